"""Servers that start together on one machine share its memory. Each gets what those before it leave."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from doctor.facts import Facts, Report, Request
from doctor.facts.machine import Gpu, Holder, Machine
from doctor.memory.budget import free_on, free_ram
from doctor.pipeline.checking import with_plan


class Neighbours:
    """The servers that were judged so far, by their machine and by each group in which they start."""

    def __init__(self) -> None:
        self._groups: dict[tuple[object, str], list[Report]] = {}

    def add(self, request: Request, report: Report) -> None:
        for group in _groups_of(request):
            self._groups.setdefault(group, []).append(report)

    def before(self, request: Request) -> list[Report]:
        """Lists the servers that start before this one on its machine. One in several groups gets the fullest."""
        groups = (self._groups.get(group, []) for group in _groups_of(request))
        return list(max(groups, key=lambda group: _held_by(group).total(), default=[]))


def subtract_neighbours(facts: Facts, neighbours: Sequence[Report]) -> Facts:
    """Plans a server again with the memory that its neighbours leave."""
    held = _held_by(neighbours)
    if not any(held[budget.gpu] for budget in facts.plan.memory):
        return facts
    machine = _without_their_memory(facts.machine, neighbours, facts.request.assume_idle)
    return with_plan(replace(facts.request, assume_idle=False), replace(facts, machine=machine))


def _groups_of(request: Request) -> list[tuple[object, str]]:
    machine = (request.gpu, request.assignment and request.assignment.name)
    return [(machine, label) for label in request.definition.machines] if request.definition else []


def _held_by(reports: Sequence[Report]) -> Counter[str | None]:
    """Counts the bytes on each GPU, and under None those in the RAM of CPU deploys."""
    held: Counter[str | None] = Counter()
    for budget in (budget for report in reports for budget in report.plan.memory):
        held[budget.gpu] += budget.needed_bytes if budget.held_bytes is None else budget.held_bytes
    return held


def _without_their_memory(machine: Machine, earlier: Sequence[Report], is_idle: bool) -> Machine:
    held = _held_by(earlier)

    def holders(device: str | None, present: tuple[Holder, ...]) -> tuple[Holder, ...]:
        amounts = ((report.request.definition, _held_by([report])[device]) for report in earlier)
        theirs = (Holder(0, definition.name, amount) for definition, amount in amounts if definition and amount)
        return (*(() if is_idle else present), *theirs)

    def left_on(gpu: Gpu) -> Gpu:
        free = max(free_on(gpu, is_idle) - held[gpu.id], 0)
        return replace(gpu, free_bytes=free, holders=holders(gpu.id, gpu.holders))

    available = max(free_ram(machine.ram, is_idle) - held[None], 0)
    ram = replace(machine.ram, available_bytes=available, holders=holders(None, machine.ram.holders))
    return replace(machine, gpus=tuple(map(left_on, machine.gpus)), ram=ram)
