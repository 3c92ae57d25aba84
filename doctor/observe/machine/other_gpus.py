"""AMD and Apple GPUs: enough for the memory checks and for choosing a device."""

import os
from pathlib import Path

from doctor.facts import GIB, Cpu, Gpu, Ram
from doctor.observe.files import counters_in, number_in, text_of
from doctor.observe.machine.visibility import under_masks

# An APU's own memory is a small carve-out, and it works from the host's RAM.
CARVE_OUT_BYTES = 4 * GIB
# Metal lets one process use about three quarters of the RAM.
METAL_SHARE = 0.75


def amd_gpus(root: Path, masks: dict[str, str]) -> tuple[Gpu, ...]:
    nodes = sorted(root.glob("sys/class/kfd/kfd/topology/nodes/[0-9]*"), key=lambda node: int(node.name))
    described = (counters_in(node / "properties") for node in nodes)
    gpus = [_amd_gpu(index, found, root) for index, found in enumerate(p for p in described if p.get("simd_count"))]
    return under_masks(gpus, masks)


def _amd_gpu(index: int, properties: dict[str, int], root: Path) -> Gpu:
    render = f"renderD{properties.get('drm_render_minor')}"
    device = root / "sys/class/drm" / render / "device"
    pools = ["vram"]
    unified = (number_in(device / "mem_info_vram_total") or 0) < CARVE_OUT_BYTES
    if unified:
        pools.append("gtt")
    total, used = (sum(number_in(device / f"mem_info_{p}_{what}") or 0 for p in pools) for what in ("total", "used"))
    version = properties.get("gfx_target_version", 0)
    target = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
    closed = [node for node in ("dev/kfd", f"dev/dri/{render}") if not os.access(root / node, os.R_OK | os.W_OK)]
    return Gpu(
        index=index,
        vendor="amd",
        name=text_of(device / "product_name") or f"AMD {target}",
        gfx_target=target if version else None,
        uuid=f"GPU-{properties.get('unique_id', 0):016x}",
        total_bytes=total,
        free_bytes=total - used if total else None,
        unified=unified,
        error=f"/{closed[0]} cannot be opened" if closed else None,
    )


def apple_gpu(system: str, cpu: Cpu, ram: Ram) -> tuple[Gpu, ...]:
    if system != "darwin" or "Apple" not in cpu.name:
        return ()
    total = int(ram.total_bytes * METAL_SHARE)
    free = min(total, ram.available_bytes)
    return (Gpu(index=0, ordinal=0, vendor="apple", name=cpu.name, total_bytes=total, free_bytes=free, unified=True),)
