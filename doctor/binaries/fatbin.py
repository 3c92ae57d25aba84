"""The GPU targets in a library's CUDA fatbins, from their headers alone."""

import struct
from collections import Counter
from collections.abc import Iterator

from doctor.binaries.elf import Elf, MalformedElf
from doctor.facts.base import MajorMinor
from doctor.facts.library import GpuCode

MAGIC = 0xBA55ED50
CONTAINER = struct.Struct("<I2xHQ")  # magic, header size, body size
ENTRY = struct.Struct("<H2xIQ8xHHI8xQ")  # kind, header size, payload size, minor, major, architecture, flags
PREFIXES = {1: "compute", 2: "sm"}
SUFFIXES = {0x100000: "a", 0x200000: "f"}
PADDING_STEP = 4096


def gpu_code(elf: Elf) -> tuple[GpuCode, ...]:
    """Reads the CUDA targets. __nv_relfatbin is left out: its copies from before device linking never load."""
    start, size = elf.section(b".nv_fatbin") or (0, 0)
    units = Counter(_targets(elf, *body) for body in _containers(elf, start, start + size))
    return tuple(GpuCode(targets, count, ptx) for (targets, ptx), count in units.most_common() if targets)


def _containers(elf: Elf, offset: int, end: int) -> Iterator[tuple[int, int]]:
    while offset + CONTAINER.size <= end:
        head = elf.read(offset, CONTAINER.size)
        if not head[0]:
            padding = elf.read(offset, min(PADDING_STEP, end - offset))
            offset += len(padding) - len(padding.lstrip(b"\0"))
            continue
        magic, header, body = CONTAINER.unpack(head)
        if magic != MAGIC or header < CONTAINER.size or offset + header + body > end:
            raise MalformedElf("its CUDA code is in a layout that is not understood")
        yield offset + header, offset + header + body
        offset += header + body


def _targets(elf: Elf, offset: int, end: int) -> tuple[tuple[str, ...], MajorMinor | None]:
    found: dict[str, int] = {}
    ptx: MajorMinor | None = None
    while offset + ENTRY.size <= end:
        kind, header, payload, minor, major, architecture, flags = ENTRY.unpack(elf.read(offset, ENTRY.size))
        if header < ENTRY.size:
            raise MalformedElf("a CUDA fatbin entry has no header")
        if kind in PREFIXES:
            suffix = "".join(letter for bit, letter in SUFFIXES.items() if flags & bit)[:1]
            found[f"{PREFIXES[kind]}_{architecture}{suffix}"] = architecture
        if PREFIXES.get(kind) == "compute":
            ptx = max(ptx or (0, 0), (major, minor))
        offset += header + payload
    return tuple(sorted(found, key=lambda target: (target[0] == "c", found[target], target))), ptx
