"""Where the GPU's time goes in one image, and our attention and products beside the alternatives."""

import gc
from functools import partial
from itertools import product as every
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile

from benchmarks.support.models import ATTENTION_KINDS, attention_inputs
from zimage_core.spec import ImageSpec
from zimage_worker.engine import kernels as portable
from zimage_worker.engine import ops
from zimage_worker.engine.kernels import hopper
from zimage_worker.engine.rows import Rows
from zimage_worker.engine.transformer.weights import product
from zimage_worker.loading.load import load_engine
from zimage_worker.serving.runner import Unobserved

SHOWN = 16
BLOCK_RUNS = 8 * 32  # in one image
SAMPLES = 5


def tier(*modules):
    """Puts kernels in force without the worker's check. A later module wins."""
    return patch.dict(ops.kernels, {name: getattr(each, name) for each in modules for name in each.__all__})


WAYS = {"": partial(tier, portable, hopper), " without Hopper's kernels": partial(tier, portable)}


def measure(setting):
    for precision in () if setting.tiny else ("bf16", "int8"):
        gc.collect()
        engine = load_engine(setting.worker_settings(precision))
        for _ in range(3):
            with profile(activities=[ProfilerActivity.CUDA]) as profiler:
                engine.draw(
                    ImageSpec(prompt=setting.new_prompt(), width=1024, height=1024, seed=0), (), Unobserved()
                )
        kernels = sorted(profiler.key_averages(), key=lambda kernel: -kernel.device_time_total)
        print(f"{precision}: {sum(kernel.device_time_total for kernel in kernels) / 1000:.1f} ms in kernels")
        for kernel in kernels[:SHOWN]:
            print(f"{kernel.device_time_total / 1000:8.1f} ms {kernel.count:5} x {kernel.key[:80]}")


def for_an_image(setting, work):
    """Milliseconds for as many calls as an image makes."""

    def repeated():
        for _ in range(setting.repeats(BLOCK_RUNS)):
            work()

    return setting.milliseconds(repeated, SAMPLES)


def tokens_of(setting, side):
    return (setting.side(side) // 16) ** 2 + 128


def attention(setting):
    tokens, heads = tokens_of(setting, 1024), 2 if setting.tiny else 30
    length = torch.tensor([tokens], dtype=torch.int32, device=setting.device)
    for kind in ATTENTION_KINDS:
        qkv = attention_inputs(kind, tokens, heads, setting.device).bfloat16()
        ours = partial(ops.attend, qkv, length, heads, heads, False)
        theirs = partial(F.scaled_dot_product_attention, *qkv[None].transpose(1, 2).chunk(3, dim=1))
        for name, way in WAYS.items():
            with way():
                setting.record(f"{kind} attention{name}", for_an_image(setting, ours))
        with sdpa_kernel(SDPBackend.MATH if setting.tiny else SDPBackend.CUDNN_ATTENTION):
            setting.record(f"{kind} attention by cuDNN", for_an_image(setting, theirs))


def products(setting):
    """A block's four products, with SwiGLU and the quantising of its result."""
    dim, hidden = (96, 256) if setting.tiny else (3840, 10240)
    for precision, side in every(("bf16", "fp8", "int8"), (512, 1024)):
        operand = partial(random_rows, setting.device, precision == "fp8", precision == "int8")
        x = operand(tokens_of(setting, side), dim)
        weights = operand(3 * dim, dim), operand(dim, dim), operand(2 * hidden, dim), operand(dim, hidden)
        for name, way in WAYS.items():
            with way():
                milliseconds = for_an_image(setting, partial(block_products, x, *weights))
            setting.record(f"{precision} products at {side}{name}", milliseconds)


def random_rows(device, fp8, int8, count, width):
    values = torch.randn(count, width, dtype=torch.bfloat16, device=device)
    return ops.store(values, Rows.empty(values, width, fp8, int8))


def block_products(x, qkv, out, up, down):
    for weight in (qkv, out):
        product(x, weight)
    product(ops.multiply_swiglu(*x, up, torch.bfloat16), down)
