"""Relative errors against diffusers in strict float32: from the prompt to one velocity, and of the VAE."""

import gc
from statistics import fmean
from typing import get_args

import torch
from diffusers import ZImagePipeline

from zimage_worker.loading.load import load_engine
from zimage_worker.settings import Precision

SIGMAS = (1.0, 0.75, 0.3)


@torch.no_grad()
def measure(setting):
    side, prompt = setting.side(1024) // 8, setting.new_prompt()
    latent = torch.randn(16, side, side, generator=torch.Generator().manual_seed(0)).to(setting.device)
    pipeline = ZImagePipeline.from_pretrained(setting.model, dtype=torch.bfloat16).to(setting.device)
    pipeline.vae.float()
    results = {"stock": diffusers_results(pipeline, prompt, latent)}
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        velocities, picture = diffusers_results(pipeline.to(dtype=torch.float32), prompt, latent)
    del pipeline
    for precision in ("bf16", "int8") if setting.tiny else get_args(Precision):
        gc.collect()
        results[precision] = our_results(load_engine(setting.worker_settings(precision)), prompt, latent)
    for name, (their_velocities, their_picture) in results.items():
        setting.record(f"{name} velocity error", fmean(map(error, their_velocities, velocities)))
        setting.record(f"{name} vae error", error(their_picture, picture))


def diffusers_results(pipeline, prompt, latent):
    features, _ = pipeline.encode_prompt(prompt, device=latent.device, do_classifier_free_guidance=False)
    given = [latent[:, None].to(pipeline.transformer.dtype)]
    times = [torch.tensor([1 - sigma], device=latent.device) for sigma in SIGMAS]
    velocities = [-pipeline.transformer(given, time, features).sample[0][:, 0] for time in times]
    unscaled = latent / pipeline.vae.config.scaling_factor + pipeline.vae.config.shift_factor
    return velocities, pipeline.vae.decode(unscaled[None]).sample[0].permute(1, 2, 0)


def our_results(engine, prompt, latent):
    caption = engine.denoiser.read_caption(engine.text_encoder.encode(prompt), latent)
    moments = engine.denoiser.moments(torch.tensor(SIGMAS, device=latent.device))
    velocities = [engine.denoiser.velocity(latent, caption, moment, lambda: None) for moment in moments]
    return velocities, engine.vae.decode(latent)


def error(value, reference):
    return float((value.float() - reference).norm() / reference.norm())
