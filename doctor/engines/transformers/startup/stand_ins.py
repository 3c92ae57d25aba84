"""Stands in for the parts of a load that would read, fill or quantize whole weights."""

from __future__ import annotations

import functools
from typing import Any

import torch

from kernels_probe.simulation import meta_weights, tensors
from kernels_probe.simulation.patching import operator_stand_ins, returning

from . import names


def patch() -> None:
    tensors.meta_on_host.update(("empty", "empty_like", "zeros", "zeros_like"))
    tensors.UNAFFECTED.discard(torch.device)
    tensors.METHODS[torch.device] = _device
    names.ON_NETWORK_MOUNT.replace(returning(False))  # there it reads whole files
    for operator in names.QUANTIZING_OPERATORS:
        operator_stand_ins[f"bitsandbytes::{operator}"] = functools.partial(_shapes_beside_input, operator)


def _device(*args: Any, **kwargs: Any) -> Any:
    """Reads a bare number as a GPU, as a device map writes it. A CPU build of torch cannot."""
    is_number = len(args) == 1 and isinstance(args[0], int)
    return torch.device("cuda", args[0]) if is_number else torch.device(*args, **kwargs)


def _shapes_beside_input(operator: str, weight: Any, *args: Any, **kwargs: Any) -> Any:
    """Returns results with no values, on the weight's device. The operator would hand addresses to native code."""
    with torch._C.DisableTorchFunction():
        place = meta_weights.place_of(weight)
        args, kwargs = meta_weights.convert(meta_weights.without_values, ((weight, *args), kwargs))
        result = getattr(torch.ops.bitsandbytes, operator)(*args, **kwargs)
        return meta_weights.convert(lambda tensor: meta_weights.settle(tensor, place), result)
