"""AMD's GPUs and their driver, from the kernel's own files. No part of ROCm is loaded."""

import os
import stat
from pathlib import Path

from doctor.facts import GIB
from doctor.facts.architecture import AmdArchitecture
from doctor.facts.machine import AmdDriver, ClosedDevice, Gpu
from doctor.machines.local.host import DISPLAY_CLASS, pci_classes
from doctor.machines.local.visibility import under_masks
from doctor.small_files import counters_in, number_in, text_of

AMD_VENDOR, ACCELERATOR_CLASS = "0x1002", "0x12"
KFD = "/dev/kfd"
SRAM_ECC = 0x04000000  # HSA_CAP_SRAM_EDCSUPPORTED, in the kernel's kfd_sysfs.h
# An APU's own memory is a small carve-out, and it works from the host's RAM.
CARVE_OUT_BYTES = 4 * GIB
NODES_WITH_OVERRIDES = 16
# They change which code ROCm loads. With a number, the override is for that node of the topology.
HSA_VARIABLES = (
    "HSA_XNACK",
    "HSA_OVERRIDE_GFX_VERSION",
    *(f"HSA_OVERRIDE_GFX_VERSION_{node}" for node in range(NODES_WITH_OVERRIDES)),
)

Properties = dict[str, int]


def amd_driver(root: Path) -> AmdDriver:
    classes, nodes = pci_classes(root, AMD_VENDOR), _nodes(root)
    renders = [_render_node(properties) for properties in nodes.values() if properties.get("simd_count")]
    closed = (_closed(path, root) for path in ((KFD, *renders) if renders else ()))
    return AmdDriver(
        version=text_of(root / "sys/module/amdgpu/version") or None,
        is_loaded=bool(nodes) or os.path.exists(root / "sys/module/amdgpu"),
        pci_gpus=sum(kind.startswith((DISPLAY_CLASS, ACCELERATOR_CLASS)) for kind in classes),
        pci_accelerators=sum(kind.startswith(ACCELERATOR_CLASS) for kind in classes),
        kfd_gpus=len(renders) + sum(not properties for properties in nodes.values()),
        closed=tuple(device for device in closed if device),
        kfd_group=_guarding_group(root / KFD.lstrip("/")),
    )


def amd_gpus(root: Path, masks: dict[str, str]) -> tuple[Gpu, ...]:
    nodes = ((node, properties) for node, properties in _nodes(root).items() if properties.get("simd_count"))
    return under_masks([_gpu(index, node, properties, root) for index, (node, properties) in enumerate(nodes)], masks)


def _nodes(root: Path) -> dict[int, Properties]:
    """Reads each node's properties. The kernel refuses those of a GPU that the device cgroup does not allow."""
    folders = (folder for folder in root.glob("sys/class/kfd/kfd/topology/nodes/*") if folder.name.isdigit())
    return dict(sorted((int(folder.name), counters_in(folder / "properties")) for folder in folders))


def _render_node(properties: Properties) -> str:
    return f"/dev/dri/renderD{properties.get('drm_render_minor')}"


def _gpu(index: int, node: int, properties: Properties, root: Path) -> Gpu:
    render = _render_node(properties)
    device = root / "sys/class/drm" / os.path.basename(render) / "device"
    unified = (number_in(device / "mem_info_vram_total") or 0) < CARVE_OUT_BYTES
    pools = ("vram", "gtt") if unified else ("vram",)
    total, used = (sum(number_in(device / f"mem_info_{p}_{what}") or 0 for p in pools) for what in ("total", "used"))
    version = properties.get("gfx_target_version", 0)
    target = AmdArchitecture.numbered(version // 10000, version // 100 % 100, version % 100).target
    closed = _closed(KFD, root) or _closed(render, root)
    return Gpu(
        index=index,
        vendor="amd",
        name=text_of(device / "product_name") or f"AMD {target}",
        gfx_target=target if version else None,
        kfd_node=node,
        sramecc=bool(properties["capability"] & SRAM_ECC) if "capability" in properties else None,
        uuid=f"GPU-{properties.get('unique_id', 0):016x}",
        total_bytes=total,
        free_bytes=total - used if total else None,
        unified=unified,
        error=f"{closed.path} cannot be opened" if closed else None,
    )


def _closed(path: str, root: Path) -> ClosedDevice | None:
    """Asks without opening, which would register this process with the driver and wake the GPU."""
    file = root / path.lstrip("/")
    if os.access(file, os.R_OK | os.W_OK):
        return None
    if not os.path.exists(file):
        return ClosedDevice(path, "absent")
    group = _guarding_group(file)
    if group is None or group in (os.getegid(), *os.getgroups()):
        return ClosedDevice(path, "policy")
    return ClosedDevice(path, "permissions", group)


def _guarding_group(file: Path) -> int | None:
    """Gives the group of a file that is not open to all."""
    try:
        status = file.stat()
    except OSError:
        return None
    return None if status.st_mode & stat.S_IWOTH else status.st_gid
