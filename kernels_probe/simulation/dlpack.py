"""Makes tensors of memory that an engine took from the driver and hands to torch in a DLPack capsule."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from kernels_probe.simulation.patching import wrap
from kernels_probe.simulation.storage import Record, attach

ON_CUDA = 2
KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("kind", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
    )


def install() -> None:
    wrap(torch, "from_dlpack", _from_dlpack)
    wrap(torch.utils.dlpack, "from_dlpack", _from_dlpack)


def _from_dlpack(real: Callable[..., Any], source: Any, **options: Any) -> Any:
    if '"dltensor"' not in repr(source):
        return real(source, **options)
    signature = ctypes.PYFUNCTYPE(ctypes.POINTER(DLTensor), ctypes.py_object, ctypes.c_char_p)
    described = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(source, b"dltensor").contents
    if described.device_type != ON_CUDA:
        return real(source, **options)
    dtype = getattr(torch, f"{KINDS[described.kind]}{described.bits}")
    tensor = torch.empty(described.shape[: described.ndim], dtype=dtype, device="meta")
    return attach(tensor, Record("cuda", address=described.data))
