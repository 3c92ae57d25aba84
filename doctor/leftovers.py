"""The shared memory and the socket files that a process tree made, and cannot remove once it is killed."""

import contextlib
import os
import stat
import sys
import time
from collections.abc import Collection, Iterable
from pathlib import Path

SHARED_MEMORY = "/dev/shm"
CLOCK_SLACK_SECONDS = 0.05  # files are stamped by a coarser clock

FileId = tuple[int, int]  # device and inode


class Leftovers:
    """The files that one process tree leaves behind. Make it before the tree starts. It works only on Linux.

    A file is the tree's own if it is this user's, appeared after the start, was held by the tree, and is held by no
    other process.
    """

    def __init__(self) -> None:
        self._started = time.time() - CLOCK_SLACK_SECONDS
        self._earlier = set(_shared_memory().values())
        self._memory: dict[str, FileId] = {}
        self._sockets: dict[str, FileId] = {}
        self._tree: set[int] = set()

    def note(self, pids: Collection[int]) -> None:
        """Notes what these processes hold. They must still be alive."""
        if sys.platform != "linux" or not pids:
            return
        self._tree.update(pids)
        if new := {path: file for path, file in _shared_memory().items() if file not in self._earlier}:
            held = _files_held_by(pids)
            self._memory |= {path: file for path, file in new.items() if file in held}
        for path in _paths_bound_by(pids):
            if (found := _own(path)) and stat.S_ISSOCK(found.st_mode) and found.st_mtime >= self._started:
                self._sockets[path] = _id(found)

    def remove(self) -> None:
        """Removes what was noted, once the tree is dead."""
        if not (self._memory or self._sockets):
            return
        others = {int(name) for name in os.listdir("/proc") if name.isdecimal()} - self._tree
        held = _files_held_by(others) if self._memory else set()
        bound = _paths_bound_by(others) if self._sockets else set()
        for path, file in (self._memory | self._sockets).items():
            if file not in held and path not in bound and (found := _own(path)) and _id(found) == file:
                with contextlib.suppress(OSError):
                    os.unlink(path)
        self._memory, self._sockets = {}, {}


def _id(status: os.stat_result) -> FileId:
    return status.st_dev, status.st_ino


def _own(path: str) -> os.stat_result | None:
    with contextlib.suppress(OSError):
        if (status := os.lstat(path)).st_uid == os.geteuid():
            return status
    return None


def _shared_memory() -> dict[str, FileId]:
    statuses = ((path, _own(path)) for path in _paths_in(SHARED_MEMORY))
    return {path: _id(status) for path, status in statuses if status and stat.S_ISREG(status.st_mode)}


def _files_held_by(pids: Iterable[int]) -> set[FileId]:
    """Lists the shared memory that these processes hold, by inode, since a semaphore is mapped under another name."""
    held = set()
    for pid in pids:
        for link, target in _descriptors(pid):
            if target.startswith(SHARED_MEMORY):
                with contextlib.suppress(OSError):
                    held.add(_id(os.stat(link)))
        for line in _lines(f"/proc/{pid}/maps"):
            if SHARED_MEMORY in line:
                device, inode = line.split()[3:5]
                major, minor = (int(part, 16) for part in device.split(":"))
                held.add((os.makedev(major, minor), int(inode)))
    return held


def _paths_bound_by(pids: Iterable[int]) -> set[str]:
    """Lists the paths of the Unix sockets that these processes listen on. A client's end has none."""
    sockets = {target for pid in pids for _, target in _descriptors(pid) if target.startswith("socket:")}
    rows = (line.split(maxsplit=7) for line in (_lines("/proc/net/unix") if sockets else ()))
    return {row[7] for row in rows if len(row) == 8 and f"socket:[{row[6]}]" in sockets and row[7].startswith("/")}


def _descriptors(pid: int) -> Iterable[tuple[str, str]]:
    for link in _paths_in(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            yield link, os.readlink(link)


def _paths_in(folder: str) -> list[str]:
    try:
        return [os.path.join(folder, name) for name in os.listdir(folder)]
    except OSError:
        return []


def _lines(path: str) -> list[str]:
    try:
        return os.fsdecode(Path(path).read_bytes()).splitlines()
    except OSError:
        return []
