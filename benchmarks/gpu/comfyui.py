"""ComfyUI's own loaders, sampler and VAE, from the prompt to pixels, without its server and its PNG.

It runs in a process of its own, since ComfyUI reads the command line as it is imported.
"""

import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.gpu.peers import STEPS
from benchmarks.gpu.setting import Setting
from benchmarks.support import checkpoints

OPTIONS = "--gpu-only", "--enable-triton-backend"
PROMPT_WORDS = 90  # with the chat template, about 100 tokens


def measure(setting):
    if setting.comfyui and not setting.tiny:
        subprocess.run([sys.executable, "-m", __name__, setting.folder, setting.comfyui], check=True)


def in_int8(tensors):
    """As in ComfyUI's own `int8_convrot` files."""
    stored = dict(tensors)
    for name, value in tensors.items():
        if checkpoints.is_block_matrix(name, value):
            own, options, _ = checkpoints.int8_convrot(value)
            own["comfy_quant"] = checkpoints.as_marker(options)
            stored |= {f"{name.removesuffix('weight')}{suffix}": tensor for suffix, tensor in own.items()}
    return stored


@torch.inference_mode()
def time_images(setting):
    import comfy.options

    comfy.options.enable_args_parsing()
    import comfy.ops
    import comfy.sample
    import comfy.sd
    import comfy_kitchen

    backends = comfy_kitchen.list_backends().items()
    in_use = [name for name, state in backends if state["available"] and not state["disabled"]]
    setting.record("ComfyUI kernels", in_use)

    def tensors(part):
        found = checkpoints.single_file_tensors(setting.model, part, setting.device)
        return {name: value.bfloat16() for name, value in found.items()}

    encoder = comfy.sd.load_text_encoder_state_dicts([tensors("text_encoder")])
    vae, prompts = comfy.sd.VAE(tensors("vae")), iter(range(1000))

    def draw(model, side):
        tokens = encoder.tokenize(f"{next(prompts):03}" + " red" * PROMPT_WORDS)
        prompt, empty = encoder.encode_from_tokens_scheduled(tokens), torch.zeros(1, 16, side // 8, side // 8)
        noise = comfy.sample.prepare_noise(empty, 0)
        recipe = STEPS, 1.0, "euler", "simple"
        latent = comfy.sample.sample(model, noise, *recipe, prompt, prompt, empty, disable_pbar=True)
        assert vae.decode(latent).cpu().isfinite().all()

    for precision, stored in {"bf16": dict, "int8": in_int8}.items():
        model = comfy.sd.load_diffusion_model_state_dict(stored(tensors("transformer")))
        for way in ("", " with cuDNN"):  # ComfyUI prefers FlashAttention, which is the slower one on Hopper
            first = "CUDNN_ATTENTION" if way else "FLASH_ATTENTION"
            comfy.ops.SDPA_BACKEND_PRIORITY.sort(key=lambda backend: backend.name != first)
            milliseconds = setting.milliseconds(lambda: draw(model, 1024), 5)  # noqa: B023
            setting.record(f"ComfyUI {precision} 1024{way}", milliseconds)


if __name__ == "__main__":
    _, folder, checkout = sys.argv
    sys.argv[1:] = OPTIONS
    sys.path.insert(0, checkout)
    time_images(Setting(Path(folder), tiny=False))
