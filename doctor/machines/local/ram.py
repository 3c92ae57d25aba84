"""The RAM that a process started here could take, under every cgroup above it."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

import psutil

from doctor.facts.base import MIB
from doctor.facts.machine import Holder, Ram
from doctor.small_files import counters_in, number_in, text_of


class Controller(NamedTuple):
    name: Literal["cgroup v1", "cgroup v2"]
    limit: str
    usage: str
    reclaimable: tuple[str, ...]  # page cache counts as usage, but gives way


V1 = Controller(
    "cgroup v1", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")
)
V2 = Controller("cgroup v2", "memory.max", "memory.current", ("inactive_file", "active_file"))
NOTABLE_BYTES = 256 * MIB


def observe_ram(root: Path) -> Ram:
    host = psutil.virtual_memory()
    total, available, limited_by = host.total, host.available, None
    for controller, folder in _cgroups(root):
        limit = number_in(folder / controller.limit)
        if limit is None or limit >= host.total:
            continue
        counters = counters_in(folder / "memory.stat")
        cache = sum(counters.get(name, 0) for name in controller.reclaimable)
        used = max((number_in(folder / controller.usage) or 0) - cache, 0)
        total, available, limited_by = min(total, limit), min(available, max(limit - used, 0)), controller.name
    holders = _largest_processes() if total - available > NOTABLE_BYTES else ()
    return Ram(total_bytes=total, available_bytes=available, limited_by=limited_by, holders=holders)


def oom_kills() -> int | None:
    """Counts the processes that the kernel has killed for memory since it started, in any cgroup."""
    return counters_in(Path("/proc/vmstat")).get("oom_kill")


def _cgroups(root: Path) -> Iterator[tuple[Controller, Path]]:
    """Yields this process's memory cgroup and its ancestors. In a container only the mount's top may exist."""
    for line in text_of(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            controller, mount = V2, root / "sys/fs/cgroup"
        elif "memory" in controllers.split(","):
            controller, mount = V1, root / "sys/fs/cgroup/memory"
        else:
            continue
        group = PurePosixPath(path.lstrip("/"))
        yield from ((controller, mount / level) for level in (group, *group.parents))


def _largest_processes() -> tuple[Holder, ...]:
    sizes = [(p.info["memory_info"].rss, p.pid) for p in psutil.process_iter(["memory_info"]) if p.info["memory_info"]]
    return tuple(holder(pid, rss) for rss, pid in sorted(sizes, reverse=True)[:3] if rss > NOTABLE_BYTES)


def holder(pid: int, held: int | None) -> Holder:
    try:
        return Holder(pid, psutil.Process(pid).name(), held)
    except psutil.Error:  # gone, or in another container
        return Holder(pid, None, held)
