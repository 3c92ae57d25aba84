"""The table of a set that spans machines: a row for each group of alike ones, with what sets it apart."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from doctor.facts import traits
from doctor.facts.base import some_of
from doctor.facts.report import Member, ReportSet
from doctor.report.formats import wording

COLUMNS = ("Server", "Machines", "GPUs", "Result", "Unlike the rest")
MAX_NAMED = 2
MAX_DIFFERENCES = 3


class Row(NamedTuple):
    verdict: str
    cells: dict[str, str]  # by column


def has_machines(report: ReportSet) -> bool:
    return any(member.request.assignment for member in report.reports)


def table_of(report: ReportSet) -> tuple[list[str], list[Row]]:
    """Gives the columns that hold anything, and the rows: the worst first, and then the largest."""
    by_server: dict[str, list[Member]] = {}
    for member in report.reports:
        definition = member.request.definition
        by_server.setdefault(wording.defined_at(definition) if definition else "", []).append(member)
    rows = [row for server, members in by_server.items() for row in _rows(server, members, report.verdict)]
    return [column for column in COLUMNS if any(row.cells[column] for row in rows)], rows


def _rows(server: str, members: Sequence[Member], worst: str) -> list[Row]:
    described = _traits_of_each(members)
    usual = _usual(members, described)
    groups: dict[tuple[str, ...], list[Member]] = {}
    for member, own in zip(members, described, strict=True):
        odd = [f"{name} {own.get(name, traits.ABSENT)}" for name in usual if own and own.get(name) != usual[name]]
        cells = (
            member.verdict,
            traits.names_of(member.facts.machine.gpus),
            _result(member),
            some_of(odd, MAX_DIFFERENCES),
        )
        groups.setdefault(cells, []).append(member)
    ordered = sorted(groups.items(), key=lambda group: (group[0][0] != worst, -len(group[1])))
    return [
        Row(verdict, dict(zip(COLUMNS, (server, _names(group), *cells), strict=True)))
        for (verdict, *cells), group in ordered
    ]


def _traits_of_each(members: Sequence[Member]) -> list[dict[str, str]]:
    """Describes each member's machine and software, once for all that share their facts."""
    distinct = {id(member.facts): member for member in members}
    described = {key: _traits(member) for key, member in distinct.items()}
    return [described[id(member.facts)] for member in members]


def _traits(member: Member) -> dict[str, str]:
    seen = member.facts
    if not seen.machine.is_seen or member.request.is_idle:
        return {}
    variables = traits.of_variables(seen.node.network.variables) if seen.node and seen.node.network else {}
    software = traits.of_software(seen, member.plan.engine)
    return {**software, **traits.of_model(seen.model), **traits.of_machine(seen.machine), **variables}


def _usual(members: Sequence[Member], described: list[dict[str, str]]) -> dict[str, str | None]:
    """Gives the commonest value of each trait. In a tie, it is that of a machine that passes."""
    passing_first = sorted(zip(members, described, strict=True), key=lambda each: each[0].exit_code != 0)
    known = [own for _, own in passing_first if own]
    names = dict.fromkeys(name for own in known for name in own)
    return {name: Counter(own.get(name) for own in known).most_common(1)[0][0] for name in names}


def _names(group: Sequence[Member]) -> str:
    return some_of([member.request.assignment.name for member in group if member.request.assignment], MAX_NAMED)


def _result(member: Member) -> str:
    assignment = member.request.assignment
    if assignment and assignment.idle_because:
        return assignment.idle_because
    outcome = wording.cause_or_memory(member) or member.verdict
    if not (assignment and assignment.ranks):
        return outcome
    return f"{'if given ' if assignment.role == 'spare' else ''}{assignment.ranks}: {outcome}"
