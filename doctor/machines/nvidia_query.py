"""Asks NVML and the CUDA driver API. Runs as a child process, because either can hang or crash.

It lies outside `local`, since importing that package would double the child's time.
"""

import ctypes
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import pynvml as nvml

from kernels_probe.channel import Job, emit, serve

CAPABILITY_ATTRIBUTES = (75, 76)
INTEGRATED_ATTRIBUTE = 18
SLOWDOWNS = {0x08: "hardware slowdown", 0x20: "too hot", 0x40: "far too hot", 0x80: "power brake"}
# nvml.h: this bit may also be set while the power state or the clock changes, as it does when cuInit wakes a GPU.
PASSING_SLOWDOWN = 0x08
NAMED_SLOWDOWNS = sum(SLOWDOWNS) - PASSING_SLOWDOWN
FURTHER_SAMPLES, SECONDS_BETWEEN_SAMPLES = 4, 0.25
COMPUTE_MODES = {0: "default", 1: "exclusive", 2: "prohibited", 3: "exclusive"}


def run(_: Job) -> None:
    # Side by side, so that one that hangs does not hide the other's answer.
    thread = threading.Thread(target=lambda: emit("cuda", **ask_cuda()))
    thread.start()
    try:
        emit("nvml", **ask_nvml())
    finally:
        thread.join()


def ask_nvml() -> dict[str, Any]:
    try:
        nvml.nvmlInit()
        count = nvml.nvmlDeviceGetCount()
    except nvml.NVMLError as error:
        return {"error": [error.value, str(error)]}
    return {
        "version": _optional(nvml.nvmlSystemGetDriverVersion),
        "cuda": _optional(nvml.nvmlSystemGetCudaDriverVersion),
        "gpus": [gpu for index in range(count) for gpu in _nvml_gpus(index)],
    }


def _optional(query: Callable[..., Any], *arguments: Any) -> Any:
    """Runs a query, or gives None. Old drivers, WSL and containers each lack some."""
    try:
        return query(*arguments)
    except Exception:  # not always an NVMLError: pynvml has another family for a function that the driver lacks
        return None


def _nvml_gpus(index: int) -> Iterator[dict[str, Any]]:
    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        uuid = nvml.nvmlDeviceGetUUID(handle)
    except nvml.NVMLError as error:
        yield {"index": index, "name": "NVIDIA GPU", "error": f"{error} (NVML error {error.value})"}
        return
    gpu = {
        "index": index,
        "uuid": uuid,
        "name": _name(handle) or "NVIDIA GPU",
        "capability": _optional(nvml.nvmlDeviceGetCudaComputeCapability, handle),
        "health": _health(handle),
    }
    if not (_optional(nvml.nvmlDeviceGetMigMode, handle) or [0])[0]:
        yield gpu | _memory(handle)
        return
    slots = range(_optional(nvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0)
    instances = [
        found for slot in slots if (found := _optional(nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot))
    ]
    for instance in instances:
        identity = {"uuid": _optional(nvml.nvmlDeviceGetUUID, instance), "name": _name(instance) or gpu["name"]}
        yield gpu | identity | {"mig": "instance"} | _memory(instance)
    if not instances:
        yield gpu | {"mig": "unpartitioned"}


def _health(handle: Any) -> dict[str, Any]:
    uncorrected = (nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC)
    _, _, pending, failed = _optional(nvml.nvmlDeviceGetRemappedRows, handle) or [None] * 4
    if pending is None:  # before Ampere, pages are retired instead
        pending = _optional(nvml.nvmlDeviceGetRetiredPagesPendingStatus, handle)
    reasons = _lasting_clock_reasons(handle)
    return {
        "uncorrected_ecc_errors": _optional(nvml.nvmlDeviceGetTotalEccErrors, handle, *uncorrected),
        "remap_pending": None if pending is None else bool(pending),
        "remap_failed": None if failed is None else bool(failed),
        "slowdowns": None if reasons is None else [name for bit, name in SLOWDOWNS.items() if reasons & bit],
        "compute_mode": COMPUTE_MODES.get(_optional(nvml.nvmlDeviceGetComputeMode, handle)),
    }


def _lasting_clock_reasons(handle: Any) -> int | None:
    reasons = _clock_reasons(handle)
    for _ in range(FURTHER_SAMPLES):
        if not (reasons or 0) & PASSING_SLOWDOWN or (reasons or 0) & NAMED_SLOWDOWNS:
            break
        time.sleep(SECONDS_BETWEEN_SAMPLES)
        reasons = _clock_reasons(handle)
    return reasons


def _clock_reasons(handle: Any) -> int | None:
    queries = (getattr(nvml, f"nvmlDeviceGetCurrentClocks{kind}Reasons", None) for kind in ("Event", "Throttle"))
    return next((found for query in queries if query and (found := _optional(query, handle)) is not None), None)


def _name(handle: Any) -> str | None:
    try:
        return str(nvml.nvmlDeviceGetName(handle))
    except (nvml.NVMLError, UnicodeDecodeError):  # some WSL drivers answer with bytes that are not text
        return None


def _memory(handle: Any) -> dict[str, Any]:
    try:
        info = _optional(nvml.nvmlDeviceGetMemoryInfo, handle, nvml.nvmlMemory_v2)
        info = info or nvml.nvmlDeviceGetMemoryInfo(handle)
    except nvml.NVMLError as error:
        return {"unified": error.value == nvml.NVML_ERROR_NOT_SUPPORTED}
    computing = _optional(nvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
    drawing = _optional(nvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or []
    return {
        "total_bytes": info.total - getattr(info, "reserved", 0),
        "free_bytes": info.free,
        "holders": list({process.pid: process.usedGpuMemory for process in (*computing, *drawing)}.items()),
        "drawing": list({process.pid for process in drawing} - {process.pid for process in computing}),
    }


def ask_cuda() -> dict[str, Any]:
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return {"loaded": False}
    version, count = ctypes.c_int(), ctypes.c_int()
    code = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
    cuda.cuDriverGetVersion(ctypes.byref(version))
    if code:
        text = ctypes.c_char_p()
        cuda.cuGetErrorString(code, ctypes.byref(text))
        return {"loaded": True, "cuda": version.value, "error": [code, (text.value or b"unknown error").decode()]}
    return {"loaded": True, "cuda": version.value, "gpus": [_cuda_gpu(cuda, n) for n in range(count.value)]}


def _cuda_gpu(cuda: ctypes.CDLL, ordinal: int) -> dict[str, Any]:
    device, total = ctypes.c_int(), ctypes.c_size_t()
    name, uuid = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    cuda.cuDeviceGet(ctypes.byref(device), ordinal)
    cuda.cuDeviceGetName(name, len(name), device)
    cuda.cuDeviceTotalMem_v2(ctypes.byref(total), device)
    # Only the second version tells MIG instances apart.
    getattr(cuda, "cuDeviceGetUuid_v2", cuda.cuDeviceGetUuid)(uuid, device)

    def attribute(number: int) -> int:
        value = ctypes.c_int()
        cuda.cuDeviceGetAttribute(ctypes.byref(value), number, device)
        return value.value

    return {
        "ordinal": ordinal,
        "uuid": uuid.raw.hex(),
        "name": name.value.decode(errors="replace"),
        "capability": [attribute(number) for number in CAPABILITY_ATTRIBUTES],
        "total_bytes": total.value,
        "unified": bool(attribute(INTEGRATED_ATTRIBUTE)),
    }


if __name__ == "__main__":
    serve(run)
