"""Runs the checks that are about all the machines of one deploy together."""

from collections.abc import Sequence

from msgspec.structs import replace

from doctor.facts import Facts, Finding, Report
from doctor.facts.report import Observations
from doctor.pipeline.checking import fold, run_checks
from doctor.pipeline.in_file import placed_in_file
from doctor.plugin import Check

OF_THE_WHOLE = "cluster."


def cluster_findings(reports: Sequence[Report], checks: Sequence[Check]) -> list[Finding]:
    """Runs the checks of a cluster once for each deploy among the reports."""
    deploys: dict[object, list[Facts]] = {}
    for report in reports:
        assignment = report.request.assignment
        if assignment and (report.facts.node or assignment.first_rank is not None):
            deploys.setdefault(_deploy_of(report), []).append(_facts_of(report))
    own = [check for check in checks if check.id.startswith(OF_THE_WHOLE)]
    return fold([finding for machines in deploys.values() for finding in _findings(machines, own)], checks)[0]


def _deploy_of(report: Report) -> object:
    definition = report.request.definition
    return definition and (definition.pod_group or (definition.name, definition.source))


def _facts_of(report: Report) -> Facts:
    seen = {name: getattr(report.facts, name) for name in Observations.__struct_fields__}
    return Facts(**seen, request=report.request, plan=report.plan)


def _findings(machines: list[Facts], checks: Sequence[Check]) -> list[Finding]:
    first = max(machines, key=lambda each: (each.machine.is_seen, bool(each.plan.gpus)))
    # Its own report has the engine's objections and its dry run.
    whole = replace(first, plan=replace(first.plan, objections=()), machines=tuple(machines))
    found = [*run_checks(checks, whole, "static"), *run_checks(checks, whole, "probe")]
    return [placed_in_file(finding, whole) for finding in found]
