"""A machine of a fleet, and which others are so like it that one judgement serves for all."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from doctor.facts.base import GIB, MIB
from doctor.facts.machine import Gpu, Machine, Space
from doctor.facts.source import Source
from doctor.workloads.kubernetes.scheduling import Taint

AMPLE_SHM_BYTES = 16 * GIB


@dataclass(frozen=True, kw_only=True)
class Host:
    name: str
    source: Source
    machine: Machine
    gpu: str | None = None  # for a what-if, as --gpu takes it
    # The rest is known only of a node of Kubernetes.
    labels: Mapping[str, str] | None = None
    taints: tuple[Taint, ...] = ()
    resources: Mapping[str, Machine] = field(default_factory=dict)  # what a pod gets that asks for each
    is_cordoned: bool = False  # or not ready
    has_no_gpus: bool = False

    @property
    def gpus(self) -> int:
        return sum(gpu.ordinal is not None for gpu in self.machine.gpus)

    def offering(self, resource: str) -> "Host":
        return dataclasses.replace(self, machine=self.resources.get(resource, self.machine))


def representatives(hosts: Sequence[Host], download_bytes: int, command: str) -> list[Host]:
    """Gives, for each host, the one with the least RAM among those that differ from it in nothing that is judged."""
    kinds = [_kind(host.machine, download_bytes, command) for host in hosts]
    poorest: dict[bytes, Host] = {}
    for kind, host in zip(kinds, hosts, strict=True):
        if kind not in poorest or host.machine.ram.total_bytes < poorest[kind].machine.ram.total_bytes:
            poorest[kind] = host
    return [poorest[kind] for kind in kinds]


def _kind(machine: Machine, download_bytes: int, command: str) -> bytes:
    """Gives what makes two machines alike. A fleet is judged as idle, so what its processes hold is left out."""

    def plain(gpu: Gpu) -> Gpu:
        return replace(gpu, uuid=gpu.uuid if gpu.uuid and gpu.uuid in command else None, free_bytes=None, holders=())

    def rounded(space: Space | None, ample: int) -> Space | None:
        return space and Space("", 0, min(space.free_bytes, ample) // MIB, space.writable)

    ram = replace(machine.ram, total_bytes=machine.ram.total_bytes // GIB, available_bytes=0, holders=())
    return msgspec.json.encode(
        replace(
            machine,
            gpus=tuple(map(plain, machine.gpus)),
            ram=ram,
            masks=dict.fromkeys(machine.masks, ""),  # the GPUs' ordinals show what they do
            shm=rounded(machine.shm, AMPLE_SHM_BYTES),
            disk=rounded(machine.disk, download_bytes + GIB if download_bytes else 0),
        )
    )
