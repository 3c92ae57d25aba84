"""Loads the real weights and runs them."""

from __future__ import annotations

import contextlib
import sys
import time
from typing import Any

import torch

from kernels_probe.channel import Job, emit, step

NAMES_KEPT = 200


def run(job: Job) -> None:
    step("importing transformers")
    import transformers

    from kernels_probe import loading
    from kernels_probe.warmup.exercise import Exercise, NotFinite
    from kernels_probe.warmup.speech import Listening
    from kernels_probe.warmup.tracing import Trace

    step("loading the tokenizer")
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["tokenizer"], trust_remote_code=job["trust_remote_code"])
    step("loading the weights")
    started = time.perf_counter()
    model, strays = loading.load(job)
    used = {**loading.really_used(model), **{kind: names[:NAMES_KEPT] for kind, names in strays.items()}}
    emit("measured", used=used, load_seconds=round(time.perf_counter() - started, 2))

    kind = Listening if job["task"] == "speech" else Exercise
    exercise = kind(model, tokenizer, job)
    try:
        exercise.run()
    except NotFinite:
        with Trace(model) as trace, contextlib.suppress(NotFinite):
            kind(model, tokenizer, job).run()
        exercise.results["non_finite"] = trace.non_finite or {}
    emit("measured", **exercise.results, peak_memory_bytes=_peak_memory(job["devices"]))


def _peak_memory(devices: list[str]) -> Any:
    """Gives the peak on the fullest device."""
    if devices[0].startswith("cuda"):
        return max(torch.cuda.max_memory_reserved(device) for device in devices)
    if devices[0] == "mps":
        return torch.mps.driver_allocated_memory()
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
