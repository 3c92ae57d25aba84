"""Puts the reports of several servers, or of several machines, together."""

from collections.abc import Sequence

from doctor.facts import Finding
from doctor.facts.base import DEPTHS
from doctor.facts.report import Member, Report, ReportSet, Verdict
from doctor.pipeline.checking import verdict_of
from doctor.pipeline.plugins import rank
from doctor.report.documents import stamp
from doctor.report.formats.readable import ReadableSet

WORST_FIRST: tuple[Verdict, ...] = ("fail", "incomplete", "warn", "pass")


def set_of(reports: Sequence[Report], findings: Sequence[Finding] = (), not_checked: Sequence[str] = ()) -> ReportSet:
    """Builds a set's report. `findings` are about the whole. The depths are the shallowest of any that was judged."""
    verdicts = [*(report.verdict for report in reports), *([verdict_of(findings)] if findings else [])]
    judged = [report for report in reports if not report.request.is_idle]
    return ReadableSet(
        **stamp(),
        kind="set",
        verdict=min(verdicts, key=WORST_FIRST.index, default="incomplete"),
        depth_requested=min((report.depth_requested for report in judged), key=DEPTHS.index, default="static"),
        depth_reached=min((report.depth_reached for report in judged), key=DEPTHS.index, default="static"),
        root_cause=_root_cause(reports, findings),
        findings=tuple(findings),
        not_checked=tuple(not_checked),
        reports=tuple(map(_member, reports)),
    )


def _root_cause(reports: Sequence[Report], findings: Sequence[Finding]) -> str | None:
    """Takes the first server's, unless the whole has one that comes before it."""
    of_a_server = [report.root_cause for report in reports if report.root_cause][:1]
    return min([*of_a_server, *(finding.id for finding in findings if finding.blocks)], key=rank, default=None)


def _member(report: Report) -> Member:
    definition, assignment = report.request.definition, report.request.assignment
    named = [each for each in (definition, assignment) if each]
    fields = {name: getattr(report, name) for name in Report.__struct_fields__}
    return Member(**fields, name=" on ".join(each.name for each in named), source=named[0].source)
