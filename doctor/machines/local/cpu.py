"""The processor, and the instruction sets that a program may really use on it."""

import ctypes
import re
import subprocess
from pathlib import Path

from doctor.facts.machine import Cpu
from doctor.small_files import text_of
from doctor.target import Platform

READ_XCR0 = [b"\x31\xc9", b"\x0f\x01\xd0", b"\xc3"]  # xor ecx, ecx; xgetbv; ret
YMM_STATE, ZMM_STATE = 0x06, 0xE6
HYPERVISORS = re.compile(r"QEMU|KVM|VMware|VirtualBox|Xen|Virtual Machine|Google Compute", re.I)


def observe_cpu(platform: Platform, root: Path) -> Cpu:
    arch = platform.arch
    if platform.os == "darwin":
        brand = subprocess.run(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], capture_output=True, text=True)
        return Cpu(arch=arch, name=brand.stdout.strip() or arch)
    return (arch == "x86_64" and _from_cpuid()) or from_kernel(arch, root)


def _from_cpuid() -> Cpu | None:
    """Asks CPUID, which sees an emulated CPU where /proc/cpuinfo shows the host's."""
    from cpuinfo.cpuinfo import ASM, CPUID

    cpuid = CPUID()
    try:
        highest = cpuid.get_max_extension_support()
    except OSError:  # SELinux may forbid executable memory
        return None
    flags = set(cpuid.get_flags(highest))
    enabled = 0
    if "osxsave" in flags:
        program = ASM(ctypes.c_uint32, (), READ_XCR0)
        program.compile()
        enabled = program.run()
    name = " ".join(cpuid.get_processor_brand(highest).split())
    return Cpu(arch="x86_64", name=name or "x86-64", flags=usable(flags, enabled), virtual="hypervisor" in flags)


def usable(flags: set[str], enabled_state: int) -> tuple[str, ...]:
    """Drops the vector instructions that would fault because the operating system does not save their registers."""
    unusable: tuple[str, ...] = ()
    if enabled_state & YMM_STATE != YMM_STATE:
        unusable = ("avx", "fma", "f16c", "vaes", "vpclmulqdq")
    elif enabled_state & ZMM_STATE != ZMM_STATE:
        unusable = ("avx512",)
    return tuple(sorted(flag for flag in flags if not flag.startswith(unusable)))


def from_kernel(arch: str, root: Path) -> Cpu:
    rows = (line.partition(":") for line in text_of(root / "proc/cpuinfo").splitlines())
    fields = {key.strip(): value.strip() for key, _, value in rows}
    listed = (fields.get("flags") or fields.get("Features") or "").replace("avx512_", "avx512").split()
    maker = text_of(root / "sys/class/dmi/id/sys_vendor") + text_of(root / "sys/class/dmi/id/product_name")
    return Cpu(
        arch=arch,
        name=fields.get("model name") or arch,
        flags=tuple(sorted(listed)) or None,
        virtual="hypervisor" in listed or bool(HYPERVISORS.search(maker)),
    )
