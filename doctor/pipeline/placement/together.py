"""Judges assign_ranks machines: each kind once, and then all of them together."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from doctor.facts import Finding
from doctor.facts.report import Facts, Observations, Report
from doctor.pipeline.in_file import placed_in_file
from doctor.pipeline.judging import fold, run_checks
from doctor.pipeline.placement.ranks import Site
from doctor.plugin import Check
from doctor.report.redaction.identities import without_homes
from doctor.report.redaction.known_secrets import KnownSecrets
from doctor.report.redaction.redact import redacted

OF_THE_WHOLE = "cluster."


def one_of_each_kind(sites: Sequence[Site]) -> list[Site]:
    return list({site.kind: site for site in reversed(sites)}.values())[::-1]


def for_each(sites: Sequence[Site], reports: Sequence[Report], secrets: KnownSecrets) -> list[Report]:
    """Gives every site a report that is safe to show. `reports` are those of `one_of_each_kind`."""
    shown = {
        site.kind: redacted(report, report.request, secrets=secrets)
        for site, report in zip(one_of_each_kind(sites), reports, strict=True)
    }
    return [_as_its_own(shown[site.kind], site) for site in sites]


def judged_by_kind(sites: Sequence[Site], judge: Callable[[Site], Report], secrets: KnownSecrets) -> list[Report]:
    return for_each(sites, [judge(site) for site in one_of_each_kind(sites)], secrets)


def _as_its_own(report: Report, site: Site) -> Report:
    request = report.request
    assert request.assignment
    source = replace(site.assignment.source, file=without_homes(site.assignment.source.file))
    assignment = replace(site.assignment, source=source, trouble=request.assignment.trouble)
    return replace(report, request=replace(request, assignment=assignment, machine=request.machine and source.file))


def about_the_whole(reports: Sequence[Report], checks: Sequence[Check]) -> list[Finding]:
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
