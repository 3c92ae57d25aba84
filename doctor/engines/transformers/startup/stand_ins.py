"""Stands in for the parts of a load that would read, fill or quantize whole weights, or fetch kernels."""

from __future__ import annotations

import functools
import importlib.util
from typing import Any

import torch

from kernels_probe.pretence import hollow, journal, tensors
from kernels_probe.pretence.gpus import gpus
from kernels_probe.pretence.patching import operator_stand_ins, returning

from . import names


def patch() -> None:
    tensors.hollow_on_host.update(("empty", "empty_like", "zeros", "zeros_like"))
    tensors.UNAFFECTED.discard(torch.device)
    tensors.METHODS[torch.device] = _device
    names.ON_NETWORK_MOUNT.replace(returning(False))  # there it reads whole files
    names.FETCH_KERNELS.replace(_leave_out_hub_kernels)
    for operator in names.QUANTIZING_OPERATORS:
        operator_stand_ins[f"bitsandbytes::{operator}"] = functools.partial(_shapes_beside_input, operator)


def _device(*args: Any, **kwargs: Any) -> Any:
    """A device map names GPUs by number alone, which a CPU build of torch cannot read."""
    is_number = len(args) == 1 and isinstance(args[0], int)
    return torch.device("cuda", args[0]) if is_number else torch.device(*args, **kwargs)


def _leave_out_hub_kernels(model: Any, use_kernels: bool, *_: Any, **__: Any) -> None:
    if use_kernels and gpus.count and importlib.util.find_spec("kernels"):
        journal.gap("The kernels that transformers fetches from the Hub for a GPU were left out.")


def _shapes_beside_input(operator: str, weight: Any, *args: Any, **kwargs: Any) -> Any:
    """Returns hollow results on the weight's device. The operator itself would hand addresses to native code."""
    with torch._C.DisableTorchFunction():
        place = hollow.place_of(weight)
        args, kwargs = hollow.convert(hollow.without_values, ((weight, *args), kwargs))
        result = getattr(torch.ops.bitsandbytes, operator)(*args, **kwargs)
        return hollow.convert(lambda tensor: hollow.settle(tensor, place), result)
