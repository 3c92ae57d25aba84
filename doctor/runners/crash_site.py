"""Turns the record of a fatal signal into a library, an offset and an instruction."""

import signal
from pathlib import Path
from typing import NamedTuple

from doctor.small_files import text_of
from kernels_probe.trap import RECORD

MAX_INSTRUCTION_BYTES = 15


class CrashSite(NamedTuple):
    signal: str
    library: str | None = None
    offset: int = 0  # from the library's load address, as objdump and addr2line count
    code: bytes = b""
    touched: str | None = None  # the file that is mapped at the faulting address


class _Mapping(NamedTuple):
    start: int
    end: int
    offset: int
    path: str


def locate(record: bytes) -> CrashSite:
    """Finds where a signal struck. The process must still be paused in its handler."""
    pid, number, reason, address, pointer = RECORD.unpack_from(record)
    name = signal.Signals(number).name
    if reason <= 0:  # sent by kill or raise, so the place means nothing
        return CrashSite(name)
    rows = (line.split(maxsplit=5) for line in text_of(Path(f"/proc/{pid}/maps")).splitlines())
    mappings = [
        _Mapping(int(row[0].partition("-")[0], 16), int(row[0].partition("-")[2], 16), int(row[2], 16), row[5])
        for row in rows
        if len(row) == 6
    ]
    running, touched = (next((m for m in mappings if m.start <= at < m.end), None) for at in (pointer, address))
    if running is None:
        return CrashSite(name, touched=touched and touched.path)
    base = min(mapping.start for mapping in mappings if mapping.path == running.path)
    code = _bytes_at(running.path, running.offset + pointer - running.start)
    return CrashSite(name, running.path, pointer - base, code, touched and touched.path)


def _bytes_at(path: str, offset: int) -> bytes:
    try:
        with open(path, "rb") as file:
            file.seek(offset)
            return file.read(MAX_INSTRUCTION_BYTES)
    except OSError:
        return b""
