"""Answers nvidia-smi's queries, for an engine that asks the program and not NVML."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable
from typing import Any

from kernels_probe.simulation.gpus import MIB, gpus
from kernels_probe.simulation.patching import wrap

QUERY = "--query-gpu="


def install() -> None:
    wrap(subprocess.Popen, "__init__", _start)


def _start(real: Callable[..., None], process: Any, args: Any, *more: Any, **options: Any) -> None:
    is_listed = isinstance(args, (list, tuple)) and str(args[0]).endswith("nvidia-smi")
    if is_listed and (table := _table(args)):
        args = [sys.executable, "-IS", "-c", f"print({table!r})"]
    real(process, args, *more, **options)


def _table(words: list[str]) -> str | None:
    known = {
        "name": gpus.name,
        "compute_cap": "{}.{}".format(*gpus.capability),
        "memory.total": str(gpus.total_bytes // MIB),
        "memory.free": str(gpus.free_bytes // MIB),
    }
    asked = next((word.removeprefix(QUERY).split(",") for word in words if word.startswith(QUERY)), [""])
    if not known.keys() >= set(asked):
        return None
    return "\n".join([", ".join(known[column] for column in asked)] * gpus.count)
