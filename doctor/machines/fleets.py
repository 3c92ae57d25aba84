"""The machines that --machine and --gpu name, where they name several."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from doctor.errors import EMPTY, UsageError
from doctor.facts.source import Source
from doctor.machines.host import Host
from doctor.machines.node_lists import KINDS, listed_nodes
from doctor.machines.what_if import SEVERAL_MACHINES, what_if_machine
from doctor.report.documents import json_in, machine_in

MAX_MACHINES = 10_000


def what_if_hosts(names: Sequence[str], driver: str | None) -> list[Host]:
    hosts: list[Host] = []
    for name in dict.fromkeys(names):
        found = SEVERAL_MACHINES.fullmatch(name)
        count, gpu = (int(found["count"]), found["gpus"]) if found else (1, name)
        if not 1 <= count <= MAX_MACHINES - len(hosts):
            raise UsageError(f"--gpu: the number of machines must be from 1 to {MAX_MACHINES:,}.")
        host = Host(name=gpu, source=Source(f"--gpu {name}", 0), machine=what_if_machine(gpu, driver), gpu=gpu)
        hosts += [host] * count
    return _named_apart(hosts)


def described_hosts(paths: Sequence[str]) -> list[Host]:
    if not all(path.strip() for path in paths):
        raise UsageError(EMPTY.format("--machine"))
    files = dict.fromkeys(file for path in paths for file in _files_at(Path(path)))
    hosts = [host for file in files for host in _hosts_in(file)]
    if not 1 <= len(hosts) <= MAX_MACHINES:
        raise UsageError(f"--machine: there must be 1 to {MAX_MACHINES:,} machines, and {paths[0]} has {len(hosts)}.")
    return _named_apart(hosts)


def _files_at(path: Path) -> list[Path]:
    if not path.expanduser().is_dir():
        return [path]
    names = (file.relative_to(path.expanduser()) for file in path.expanduser().rglob("*.[jJ][sS][oO][nN]"))
    shown = (name for name in names if not any(part.startswith(".") for part in name.parts))
    return [path / name for name in sorted(shown, key=_in_natural_order)]


def _in_natural_order(name: Path) -> list[str]:
    """Puts node2 before node10, since the order gives the ranks."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(name))]


def _hosts_in(file: Path) -> Iterator[Host]:
    document = json_in(file)
    if isinstance(document, dict) and document.get("kind") in KINDS:
        yield from listed_nodes(document, str(file))
    else:
        machine = msgspec.structs.replace(machine_in(document, file), origin="snapshot")
        yield Host(name=file.stem, source=Source(str(file), 0), machine=machine)


def _named_apart(hosts: list[Host]) -> list[Host]:
    """Makes the names unique: a snapshot by its path, and any other machine by a number."""
    total, so_far = Counter(host.name for host in hosts), Counter[str]()

    def named(host: Host) -> Host:
        if total[host.name] == 1:
            return host
        so_far[host.name] += 1
        is_snapshot = host.machine.origin == "snapshot"
        return replace(host, name=host.source.file if is_snapshot else f"{host.name} #{so_far[host.name]}")

    return list(map(named, hosts))
