"""What every part of the GPU benchmark shares: the model, the LoRAs, the prompts and the figures so far."""

import json
import time
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from statistics import median

import matplotlib.cbook
import torch
from PIL import Image, ImageFilter

from benchmarks.support import models
from zimage_worker.settings import WorkerSettings

PROMPT_TOKENS = 100
LORAS = 7


@dataclass
class Setting:
    folder: Path
    tiny: bool  # a rehearsal on the CPU
    baseline: Path | None = None  # another checkout, to start beside this one
    comfyui: Path | None = None

    def __post_init__(self):
        self.model, self.loras = self.folder / "model", self.folder / "loras"
        self.controlnet, self.checkpoints = (
            self.folder / "controlnet.safetensors",
            self.folder / "checkpoints",
        )
        self.sizes = models.TINY if self.tiny else models.FULL
        self.device = "cpu" if self.tiny else "cuda"
        self._prompts = count()

    @cached_property
    def tokenizer(self):
        return models.demo_tokenizer()

    def worker_settings(self, precision):
        cache = self.folder / "cache"
        return WorkerSettings(model=str(self.model), device=self.device, precision=precision, cache_dir=cache)

    def new_prompt(self, tokens=PROMPT_TOKENS):
        return models.prompt_of(tokens, self.tokenizer, f"{next(self._prompts):04}")

    def control_image(self):
        photograph = Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg"))
        return (
            photograph.resize((self.side(1024),) * 2)
            .convert("L")
            .filter(ImageFilter.FIND_EDGES)
            .convert("RGB")
        )

    def side(self, pixels):
        return max(64, pixels // 128 * 16) if self.tiny else pixels

    def repeats(self, times):
        return min(times, 2) if self.tiny else times

    def milliseconds(self, work, times):
        """The median, after one run that is not counted."""
        taken = []
        for _ in range(1 + self.repeats(times)):
            began = time.perf_counter()
            work()
            if not self.tiny:
                torch.cuda.synchronize()
            taken.append(1000 * (time.perf_counter() - began))
        return median(taken[1:])

    @property
    def figures(self):
        path = self.folder / "figures.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def record(self, name, value):
        print(f"{name}: {value:.4g}" if isinstance(value, float) else f"{name}: {value}", flush=True)
        (self.folder / "figures.json").write_text(json.dumps(self.figures | {name: value}, indent=1))
