"""What the CUDA driver and runtime say of the simulated GPUs. Engines ask them for memory that can grow in place."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable
from typing import Any

from kernels_probe.simulation.gpus import MIB, gpus
from kernels_probe.simulation.journal import progress
from kernels_probe.simulation.patching import nothing, returning

OUT_OF_MEMORY, NOT_SUPPORTED = 2, 801
GRANULE_BYTES = 2 * MIB
ERRORS = {OUT_OF_MEMORY: b"out of memory"}
UNANSWERED = b"not answered by the Simulated driver"
WITHOUT_EFFECT = (
    "cuInit", "cuCtxSetCurrent", "cuCtxSynchronize", "cuMemMap", "cuMemUnmap", "cuMemSetAccess", "cuMemAddressFree",
    "cudaSetDevice", "cudaDeviceSynchronize", "cudaGetLastError", "cudaHostRegister", "cudaHostUnregister",
)  # fmt: skip

_addresses = itertools.count(1 << 60, 1 << 42)
_handles = itertools.count(1)
_sizes: dict[int, int] = {}


def not_supported(*_: Any) -> int:
    progress.has_guessed = True  # the engine may now fall back to something that it would never really choose
    return NOT_SUPPORTED


def _number(argument: Any) -> int:
    return int(getattr(argument, "value", argument))


def _writing(value: Callable[[], Any]) -> Callable[..., None]:
    """Returns a function that answers in its first argument."""
    return lambda result, *_: setattr(result, "value", value())


def _version() -> int:
    """Returns the CUDA release that torch was built for. Whether the real driver has it is another check's question."""
    major, minor = sys.modules["torch"].version.cuda.split(".")[:2]
    return int(major) * 1000 + int(minor) * 10


def _attribute(result: Any, attribute: Any, device: Any) -> int | None:
    major, minor = gpus.capability
    # By CUdevice_attribute: multiprocessors, the capability, a block's shared memory, virtual memory, and RDMA on it.
    known = {16: gpus.multiprocessors, 75: major, 76: minor, 97: gpus.shared_memory_bytes, 102: 1, 110: 1, 128: 0}
    if _number(attribute) not in known:
        return not_supported()
    result.value = known[_number(attribute)]
    return None


def _create(handle: Any, size: Any, *_: Any) -> int | None:
    if _number(size) > gpus.free_bytes:
        return OUT_OF_MEMORY
    handle.value = next(_handles)
    _sizes[handle.value] = _number(size)
    gpus.mapped_bytes += _number(size)
    return None


def _release(handle: Any) -> None:
    gpus.mapped_bytes -= _sizes.pop(_number(handle), 0)


def _error_text(code: Any, text: Any) -> None:
    text.value = ERRORS.get(_number(code), UNANSWERED)


_BY_NAMES: dict[tuple[str, ...], Callable[..., Any]] = {
    WITHOUT_EFFECT: nothing,
    ("cuCtxGetCurrent", "cuDevicePrimaryCtxRetain"): _writing(lambda: 1),
    ("cuCtxGetDevice", "cuDeviceGet", "cudaGetDevice"): _writing(lambda: gpus.current),
    ("cuDeviceGetCount", "cudaGetDeviceCount"): _writing(lambda: gpus.count),
    ("cuDeviceGetAttribute", "cudaDeviceGetAttribute"): _attribute,
    ("cuDriverGetVersion", "cudaDriverGetVersion", "cudaRuntimeGetVersion"): _writing(_version),
    ("cuGetErrorString", "cuGetErrorName"): _error_text,
    ("cudaGetErrorString",): returning(UNANSWERED),
    ("cuMemGetAllocationGranularity",): _writing(lambda: GRANULE_BYTES),
    ("cuMemAddressReserve",): _writing(lambda: next(_addresses)),
    ("cuMemCreate",): _create,
    ("cuMemRelease",): _release,
}
ANSWERS = {name: answer for names, answer in _BY_NAMES.items() for name in names}
