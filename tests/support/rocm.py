"""AMD machines as the kernel shows them, and libraries with offload bundles."""

import hashlib
import struct
import subprocess
import zlib

from msgspec.structs import replace

from doctor.facts import GIB
from doctor.facts.stack import TorchBuild
from doctor.machines.local.amd import amd_driver, amd_gpus
from doctor.zstd import zstd
from tests.support.compiled import library
from tests.support.deploys import engine_stack, machine, stack

TORCH = TorchBuild("2.13.0+rocm7.1", hip="7.1.25424")


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    return root


def kernel_files(*targets, module="6.16.6"):
    """The files of a host with one CPU and these GPUs. A gfx1036 is the one that is built into a Ryzen."""
    nodes = "sys/class/kfd/kfd/topology/nodes"
    files = {f"{nodes}/0/properties": "simd_count 0", "dev/kfd": "", "sys/module/amdgpu/version": module}
    for node, target in enumerate(targets, 1):
        version = int(target[3:-2]) * 10000 + int(target[-2], 16) * 100 + int(target[-1], 16)
        device, minor = f"sys/class/drm/renderD{127 + node}/device", 127 + node
        files |= {
            f"{nodes}/{node}/properties": f"simd_count 8\ngfx_target_version {version}\ndrm_render_minor {minor}\n"
            f"unique_id {node}\ncapability {0x04000000 if target.startswith('gfx9') else 0}",
            f"{device}/mem_info_vram_total": GIB // 2 if target == "gfx1036" else 64 * GIB,
            f"{device}/mem_info_gtt_total": 32 * GIB,
            f"dev/dri/renderD{minor}": "",
            f"sys/bus/pci/devices/{node}/vendor": "0x1002",
            f"sys/bus/pci/devices/{node}/class": "0x120000" if target.startswith("gfx94") else "0x030000",
        }
    return files


def observed(root, files, masks=None, **changes):
    write_files(root, files)
    gpus = amd_gpus(root, masks or {})
    return machine(*gpus, amd=amd_driver(root), masks=masks or {}, **{"origin": "snapshot"} | changes)


def rocm_stack(engine=None, version=None, **installed):
    if engine is None:
        return stack(torch=TORCH, libraries=())
    base = engine_stack(engine, version, **installed)
    return replace(base, torch=TORCH, packages=base.packages | {"amdsmi": "26.1", "amd-aiter": "0.1"})


def bundle(*targets):
    ids = [b"host-x86_64-unknown-linux-gnu-", *(f"hipv4-amdgcn-amd-amdhsa--{target}".encode() for target in targets)]
    entries = (struct.pack("<QQQ", 4096, 64 * bool(index), len(name)) + name for index, name in enumerate(ids))
    return b"".join([b"__CLANG_OFFLOAD_BUNDLE__", struct.pack("<Q", len(ids)), *entries]).ljust(4096 + 64, b"\1")


def compressed(plain, version, method):
    body = (zlib.compress, zstd.compress)[method](plain)
    sizes = {
        1: struct.pack("<I", len(plain)),
        2: struct.pack("<II", 24 + len(body), len(plain)),
        3: struct.pack("<QQ", 32 + len(body), len(plain)),
    }
    return b"CCOB" + struct.pack("<HH", version, method) + sizes[version] + hashlib.md5(plain).digest()[:8] + body


def with_section(path, name, content):
    data = path.with_name("section.bin")
    data.write_bytes(content)
    subprocess.run(["objcopy", "--add-section", f"{name}={data}", path], check=True)
    data.unlink()
    return path


def hip_library(path, *bundles, flags=()):
    pages = (each.ljust(-(-len(each) // 4096) * 4096, b"\0") for each in bundles)
    return with_section(library(path, "int answer(void) { return 42; }", *flags), ".hip_fatbin", b"".join(pages))
