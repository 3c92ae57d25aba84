"""What the probes share: inputs, tolerances, and calls into packages whose interfaces change."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch

from kernels_probe.channel import Job

# Several times the rounding of one value, since sums of rounded products drift. TF32 may stand in for float32.
ROUNDING = {"float32": 2e-3, "float16": 5e-3, "bfloat16": 3e-2}
WIDTH, TOKENS, HEADS = 256, 48, 4

Outcome = tuple[Any, Any, float]  # the result, the reference and the tolerance


class Unavailable(Exception):
    """The probe cannot be made, which says nothing against the kernel."""


def random(job: Job, *shape: int) -> tuple[Any, Any]:
    """Makes a tensor for the kernel, and the same rounded values in float32."""
    values = torch.randn(*shape).to(getattr(torch, job["dtype"]))
    return values.to(job["device"], copy=True), values.float().clone()


def kernel(*paths: str) -> Callable[..., Any]:
    """Gives the first of those functions that exists. A package that is broken raises its own error."""
    for path in paths:
        module, _, name = path.rpartition(".")
        try:
            function: Callable[..., Any] | None = getattr(importlib.import_module(module), name, None)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise
        else:
            if function is not None:
                return function
    raise Unavailable(f"{paths[0]} is not installed")


def call_by_names(function: Callable[..., Any], known: dict[str, Any]) -> Any:
    """Passes those of the known arguments that this release of the function takes."""
    return function(**{name: known[name] for name in inspect.signature(function).parameters if name in known})
