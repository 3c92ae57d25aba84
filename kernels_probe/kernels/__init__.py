"""Single kernels, each compared with float32 arithmetic on the CPU over the very same inputs."""

from __future__ import annotations

import importlib
import math

import torch

from kernels_probe.channel import Job, emit
from kernels_probe.kernels.reference import Unavailable


def run(job: Job) -> None:
    """`kind` names a module beside this one, and a function in it."""
    module, _, name = job["kind"].partition(".")
    probe = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    torch.manual_seed(0)
    try:
        with torch.no_grad():
            result, reference, tolerance = probe(job)
            error = float((result.float().cpu() - reference).norm() / reference.norm())
    except Unavailable as reason:
        emit("kernel", skipped=str(reason))
    else:
        emit("kernel", error=error if math.isfinite(error) else None, tolerance=tolerance)
