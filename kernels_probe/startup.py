"""Imports torch and opens the devices, so that a failure here is not blamed on the first kernel."""

from __future__ import annotations

from kernels_probe.channel import Job, step


def run(job: Job) -> None:
    step("importing torch")
    import torch

    for device in job["devices"]:
        step(f"opening {device}")
        torch.zeros(1, device=device).cpu()
