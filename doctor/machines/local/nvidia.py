"""NVIDIA GPUs: what NVML lists, joined with what CUDA really exposes, and the traces of one that neither sees."""

import os
import re
from pathlib import Path
from typing import Any

import msgspec
import psutil

from doctor.facts.base import MajorMinor
from doctor.facts.machine import DriverError, Gpu, NvidiaDriver
from doctor.machines.local.host import DISPLAY_CLASS, pci_classes
from doctor.machines.local.ram import holder
from doctor.process import Child
from doctor.small_files import text_of

NVIDIA_VENDOR = "0x10de"
DRIVER_MOUNTS = ("usr/local/nvidia/lib64", "usr/lib/wsl/lib", "run/nvidia/driver/usr/lib/x86_64-linux-gnu")
TEGRA_TRACES = ("etc/nv_tegra_release", "sys/class/tegra-firmware")


def observe_nvidia(query: Child, timeout: float, root: Path) -> tuple[NvidiaDriver, tuple[Gpu, ...]]:
    answers = {event["event"]: event for event in query.events(timeout)}
    nvml, cuda = answers.get("nvml", {}), answers.get("cuda", {})
    ending = f"no answer in {timeout:g} s" if query.timed_out else f"the query crashed ({_crash(query, answers)})"
    module = re.search(r"\b\d{3}\.\d+(\.\d+)?\b", text_of(root / "proc/driver/nvidia/version"))
    driver = NvidiaDriver(
        version=nvml.get("version"),
        # libcuda's word counts: with a forward-compatibility package it is newer than NVML's.
        cuda=_level(cuda.get("cuda") or nvml.get("cuda")),
        has_libcuda=cuda.get("loaded", False),
        nvml_error=DriverError(*nvml["error"]) if "error" in nvml else None,
        cuda_error=DriverError(*cuda["error"]) if "error" in cuda else None,
        stalled={api: ending for api in ("nvml", "cuda") if api not in answers},
        kernel_module=module and module[0],
        pci_gpus=sum(kind.startswith(DISPLAY_CLASS) for kind in pci_classes(root, NVIDIA_VENDOR)),
        device_nodes=(root / "dev/nvidiactl").exists(),
        unsearched_folder=None if cuda.get("loaded", True) else _driver_mount(root),
        is_tegra=any(os.path.exists(root / trace) for trace in TEGRA_TRACES),
    )
    return driver, tuple(_gpu(fields) for fields in _join(nvml.get("gpus", []), cuda.get("gpus", [])))


def _crash(query: Child, answers: dict[str, Any]) -> str:
    if "exception" in answers:
        return "{type}: {message}".format(**answers["exception"]["chain"][-1])
    return f"exit status {query.returncode}"


def _level(encoded: int | None) -> MajorMinor | None:
    return (encoded // 1000, encoded % 1000 // 10) if encoded else None


def _join(listed: list[dict[str, Any]], exposed: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Joins NVML's GPUs with CUDA's by UUID: NVML ignores masks, and the two number their devices differently."""
    unmatched = {gpu["uuid"]: gpu for gpu in exposed}
    joined = []
    for gpu in listed:
        twin = unmatched.pop(_digits_of(gpu.get("uuid") or ""), {})
        known = {key: value for key, value in gpu.items() if value}
        joined.append(gpu | twin | known | {key: twin[key] for key in ("total_bytes",) if twin.get(key)})
    return joined + [gpu | {"index": len(listed) + n} for n, gpu in enumerate(unmatched.values())]


def _digits_of(uuid: str) -> str:
    """Strips a UUID to its digits. NVML puts GPU- or MIG- before it, except on a Jetson."""
    return re.sub(r"^(gpu|mig)-|-", "", uuid.lower())


def _gpu(fields: dict[str, Any]) -> Gpu:
    drawing = fields.get("drawing", [])
    holders = [
        msgspec.to_builtins(holder(pid, held)) | {"only_draws": pid in drawing}
        for pid, held in fields.get("holders", [])
    ]
    if fields.get("unified"):
        host = psutil.virtual_memory()  # CUDA's allocations are not charged to a cgroup
        fields = fields | {"total_bytes": host.total, "free_bytes": host.available}
    return msgspec.convert(fields | {"holders": holders}, Gpu)


def _driver_mount(root: Path) -> str | None:
    return next((f"/{folder}" for folder in DRIVER_MOUNTS if os.path.exists(root / folder / "libcuda.so.1")), None)
