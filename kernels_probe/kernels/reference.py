"""What the probes share: inputs, tolerances, and calls into packages whose interfaces change."""

from __future__ import annotations

import functools
import importlib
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
    """A tensor for the kernel, and the same rounded values in float32."""
    values = torch.randn(*shape).to(getattr(torch, job["dtype"]))
    return values.to(job["device"], copy=True), values.float().clone()


def kernel(path: str) -> Callable[..., Any]:
    """A package that is broken raises. One that is absent, or that takes other arguments, is merely unavailable."""
    module, _, name = path.rpartition(".")
    try:
        function = getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        function = None
    if function is None:
        raise Unavailable(f"{path} is not installed")

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        try:
            return function(*arguments, **options)
        except (TypeError, AttributeError) as error:
            raise Unavailable(f"this release of {path} has another interface") from error

    return call
