"""Tells a process tree that is getting somewhere from one that hangs."""

import contextlib
import re
import time
from collections.abc import Iterable
from typing import Literal, NamedTuple

import psutil

from doctor.facts.base import MIB

# "spinning" is a busy CPU and nothing else. Arithmetic looks like that, and so does a wait for a GPU or another rank.
Activity = Literal["working", "spinning", "idle"]

COMPILER = re.compile(r"cc1.*|cicc|ptxas.*|cudafe\+\+|nvcc|nvlink|fatbinary|clang.*|lto1.*|ld(\..+)?|lld|as")
BUSY_SHARE = 0.1  # of one core
MOVED_BYTES = 8 * MIB  # far more than heartbeats in a log and answers to health checks


class Usage(NamedTuple):
    """What one process has used so far."""

    cpu_seconds: float = 0.0
    compiling_seconds: float = 0.0
    resident_bytes: int = 0
    io_bytes: int = 0


class Sample:
    """The usage of some processes at one moment."""

    def __init__(self, processes: Iterable[psutil.Process]) -> None:
        self._taken = time.monotonic()
        self._usage: dict[psutil.Process, Usage] = {}
        for process in processes:
            with contextlib.suppress(psutil.Error):
                self._usage[process] = _usage_of(process)

    def activity_since(self, earlier: "Sample") -> Activity:
        """Classifies the activity. Work is a compiler that runs, memory that changes, or files read or written."""
        pairs = [(usage, earlier._usage.get(process, Usage())) for process, usage in self._usage.items()]
        cpu, compiling, resident, io = (
            sum(abs(now[field] - before[field]) for now, before in pairs) for field in range(len(Usage._fields))
        )
        busy_seconds = BUSY_SHARE * (self._taken - earlier._taken)
        if compiling > busy_seconds or resident + io > MOVED_BYTES:
            return "working"
        return "spinning" if cpu > busy_seconds else "idle"


def _usage_of(process: psutil.Process) -> Usage:
    times = process.cpu_times()
    own = times.user + times.system
    # A compiler that came and went between two samples shows only in its parent's total.
    compiling = times.children_user + times.children_system + (own if COMPILER.fullmatch(process.name()) else 0)
    return Usage(own, compiling, process.memory_info().rss, _io_bytes(process))


def _io_bytes(process: psutil.Process) -> int:
    try:
        counters = process.io_counters()
    except (AttributeError, ValueError, psutil.AccessDenied):  # macOS and some sandboxes keep no count
        return 0
    # A network file system shows only in the characters.
    return int(counters.read_bytes + counters.write_bytes + getattr(counters, "read_chars", 0))
