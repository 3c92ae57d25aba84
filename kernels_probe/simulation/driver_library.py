"""Puts empty libraries in the place of NVIDIA's driver, so that extensions load and no real GPU is reached."""

from __future__ import annotations

import ctypes
import os
import platform
import struct
import sys
from pathlib import Path

from kernels_probe.simulation.journal import CannotTell

NAMES = ("libcuda.so.1", "libcuda.so", "libnvidia-ml.so.1", "libnvidia-ml.so")
MACHINES = {"x86_64": 62, "aarch64": 183}

HEADER, SEGMENT, DYNAMIC_ENTRY = struct.Struct("<16sHHIQQQIHHHHHH"), struct.Struct("<IIQQQQQQ"), struct.Struct("<QQ")
ET_DYN = 3
PT_LOAD, PT_DYNAMIC, PT_GNU_STACK = 1, 2, 0x6474E551
DT_NULL, DT_HASH, DT_STRTAB, DT_SYMTAB, DT_STRSZ, DT_SYMENT, DT_SONAME = 0, 4, 5, 6, 10, 11, 14
READ_WRITE, SYMBOL_BYTES, LARGEST_PAGE = 6, 24, 1 << 16


def install(folder: Path) -> None:
    """Loads the libraries. The loader then takes them for any later request of the same name."""
    folder.mkdir(exist_ok=True)
    for name in NAMES:
        try:
            ctypes.CDLL(_write(folder, name), os.RTLD_GLOBAL)
        except OSError as error:
            raise CannotTell(f"The stand-in for the GPU driver cannot be loaded: {error}.") from error
    searched = [str(folder), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(searched)  # for programs such as nvidia-smi
    sys.setdlopenflags(os.RTLD_LAZY)  # extensions name the driver's functions, and must load without them


def _write(folder: Path, name: str) -> str:
    """Returns the path to load. It is in memory, because a scratch folder may be mounted noexec."""
    content = _empty_library(name)
    (folder / name).write_bytes(content)
    if not hasattr(os, "memfd_create"):
        return str(folder / name)
    handle = os.memfd_create(name)
    os.write(handle, content)
    return f"/proc/self/fd/{handle}"


def _empty_library(name: str) -> bytes:
    """Returns a 64-bit ELF shared object that has a name and no symbols."""
    hash_table = struct.pack("<IIII", 1, 1, 0, 0)  # one bucket and one chain, both empty
    symbols = bytes(SYMBOL_BYTES)
    strings = b"\0" + name.encode() + b"\0"

    hash_at = HEADER.size + 3 * SEGMENT.size
    symbols_at = hash_at + len(hash_table)
    dynamic_at = symbols_at + len(symbols)
    entries = {DT_SONAME: 1, DT_HASH: hash_at, DT_SYMTAB: symbols_at, DT_SYMENT: SYMBOL_BYTES, DT_STRSZ: len(strings)}
    dynamic_bytes = (len(entries) + 2) * DYNAMIC_ENTRY.size
    entries |= {DT_STRTAB: dynamic_at + dynamic_bytes, DT_NULL: 0}
    total = dynamic_at + dynamic_bytes + len(strings)

    identity, machine = b"\x7fELF\x02\x01\x01", MACHINES.get(platform.machine(), 0)
    parts = [
        HEADER.pack(identity, ET_DYN, machine, 1, 0, HEADER.size, 0, 0, HEADER.size, SEGMENT.size, 3, 0, 0, 0),
        _segment(PT_LOAD, 0, total, LARGEST_PAGE),
        _segment(PT_DYNAMIC, dynamic_at, dynamic_bytes, 8),
        _segment(PT_GNU_STACK, 0, 0, 16),
        hash_table,
        symbols,
        *(DYNAMIC_ENTRY.pack(tag, value) for tag, value in entries.items()),
        strings,
    ]
    return b"".join(parts)


def _segment(kind: int, start: int, size: int, alignment: int) -> bytes:
    return SEGMENT.pack(kind, READ_WRITE, start, start, start, size, size, alignment)
