"""What NVML says of the simulated GPUs."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

from kernels_probe.simulation.gpus import gpus
from kernels_probe.simulation.patching import nothing, returning

SUCCESS, INVALID_ARGUMENT, NOT_SUPPORTED = 0, 2, 3
P2P_STATUS_OK = 0

not_supported = returning(NOT_SUPPORTED)


def _count(count: Any) -> None:
    count.value = gpus.count


def _handle(index: Any, handle: Any) -> int:
    number = getattr(index, "value", index)
    if number >= gpus.count:
        return INVALID_ARGUMENT
    ctypes.c_void_p.from_buffer(handle).value = number + 1
    return SUCCESS


def _index_of(handle: Any) -> int:
    return (ctypes.c_void_p.from_buffer(handle).value or 1) - 1


def _index(handle: Any, index: Any) -> None:
    index.value = _index_of(handle)


def _name(handle: Any, text: Any, length: Any) -> None:
    text.value = gpus.name.encode()


def _uuid(handle: Any, text: Any, length: Any) -> None:
    text.value = f"GPU-00000000-0000-0000-0000-{_index_of(handle):012}".encode()


def _capability(handle: Any, major: Any, minor: Any) -> None:
    major.value, minor.value = gpus.capability


def _memory(handle: Any, memory: Any) -> None:
    memory.total, memory.free, memory.used = gpus.total_bytes, gpus.free_bytes, gpus.total_bytes - gpus.free_bytes


def _peer_status(first: Any, second: Any, kind: Any, status: Any) -> None:
    status.value = P2P_STATUS_OK


ANSWERS: dict[str, Callable[..., Any]] = {
    "nvmlErrorString": returning(b"not answered by the simulated NVML"),
    "nvmlInit": nothing,
    "nvmlInitWithFlags": nothing,
    "nvmlShutdown": nothing,
    "nvmlDeviceGetCount": _count,
    "nvmlDeviceGetHandleByIndex": _handle,
    "nvmlDeviceGetIndex": _index,
    "nvmlDeviceGetName": _name,
    "nvmlDeviceGetUUID": _uuid,
    "nvmlDeviceGetCudaComputeCapability": _capability,
    "nvmlDeviceGetMemoryInfo": _memory,
    "nvmlDeviceGetP2PStatus": _peer_status,
}
