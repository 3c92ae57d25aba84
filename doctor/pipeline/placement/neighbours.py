"""Servers that start together on one machine share its memory. Each gets what those before it leave."""

from collections import Counter
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from doctor.facts import Request
from doctor.facts.machine import Gpu, Holder, Machine
from doctor.facts.report import Observations, Report
from doctor.memory.budget import free_on, free_ram
from doctor.pipeline.plugins import load_checks
from doctor.pipeline.stages import judged_from

Judge = Callable[[Request, Observations], Report]


def _from_recorded(request: Request, seen: Observations) -> Report:
    return judged_from(request, seen, load_checks())


def sharing_machines(reports: Sequence[Report], judge: Judge = _from_recorded) -> list[Report]:
    """Judges again each server that has less than the whole machine. One in several groups is judged in the fullest."""
    shared: list[Report] = []
    for report in reports:
        alike = [other for other in shared if _place(other) == _place(report)] if _labels(report) else []
        groups = [[other for other in alike if label in _labels(other)] for label in _labels(report)]
        earlier = max(groups, key=lambda group: _held_by(group).total(), default=[])
        shared.append(_after(earlier, report, judge) if _competes(report, earlier) else report)
    return shared


def _place(report: Report) -> tuple[str | None, str | None]:
    return report.request.gpu, report.request.assignment.name if report.request.assignment else None


def _labels(report: Report) -> tuple[str, ...]:
    return report.request.definition.machines if report.request.definition else ()


def _held_by(reports: Sequence[Report]) -> Counter[str | None]:
    """Counts the bytes on each GPU, and under None those in the RAM of CPU deploys."""
    held: Counter[str | None] = Counter()
    for budget in (budget for report in reports for budget in report.plan.memory):
        held[budget.gpu] += budget.needed_bytes if budget.held_bytes is None else budget.held_bytes
    return held


def _competes(report: Report, earlier: Sequence[Report]) -> bool:
    held = _held_by(earlier)
    return any(held[budget.gpu] for budget in report.plan.memory)


def _after(earlier: Sequence[Report], report: Report, judge: Judge) -> Report:
    machine = _less_theirs(report.facts.machine, earlier, report.request.assume_idle)
    definition = report.request.definition and replace(report.request.definition, seeks_fixes=True)
    request = replace(report.request, assume_idle=False, definition=definition)
    again = judge(request, replace(report.facts, machine=machine))
    if report.verdict == "fail" and again.verdict != "fail":
        return report
    # The facts stay as they were seen, so that a replay can share them out anew.
    added = (replace(run, of_a_fix=True) for run in again.facts.dry_runs if run not in report.facts.dry_runs)
    facts = replace(report.facts, dry_runs=(*report.facts.dry_runs, *added))
    return replace(again, request=report.request, facts=facts)


def _less_theirs(machine: Machine, earlier: Sequence[Report], is_idle: bool) -> Machine:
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
