"""Ends all that this process started, when the doctor is no longer there to do it."""

from __future__ import annotations

import collections
import contextlib
import os
import signal
import sys

PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Keeps a descendant in this process's tree when its parent ends. Only Linux can."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_descendants() -> None:
    """Kills all descendants on Linux, in any process group. All are stopped first, so that none can start more."""
    if sys.platform != "linux":
        return
    stopped: set[int] = set()
    while found := _descendants() - stopped:
        _send(signal.SIGSTOP, found)
        stopped |= found
    _send(signal.SIGKILL, stopped)


def _send(number: int, processes: set[int]) -> None:
    for process in processes:
        with contextlib.suppress(OSError):
            os.kill(process, number)


def _descendants() -> set[int]:
    children = collections.defaultdict(list)
    with contextlib.suppress(OSError):  # there may be no /proc
        if os.readlink("/proc/self") != str(os.getpid()):
            return set()  # its numbers are those of another namespace
        for name in filter(str.isdecimal, os.listdir("/proc")):
            with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
                after_name = stat.read().rpartition(b")")[2]
                children[int(after_name.split()[1])].append(int(name))
    family = [os.getpid()]
    for parent in family:
        family += children.pop(parent, [])
    return set(family[1:])
