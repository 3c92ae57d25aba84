"""The one place where the checks' findings meet the engine's objections, and where rules age."""

from collections.abc import Iterable

from msgspec.structs import replace

from doctor.facts import Finding, Plan

# Arithmetic, and what was read from the installed copy, hold for any release.
AGEING = ("rule", "record")


def reconciled(findings: Iterable[Finding], plan: Plan) -> list[Finding]:
    """Adds the engine's objections to the static findings. A check's all-clear gives way to one under its id."""
    objected_to = {objection.id for objection in plan.objections}
    kept = [
        finding
        for finding in findings
        if finding not in plan.objections and not (finding.id in objected_to and _is_all_clear(finding))
    ]
    return [_aged(finding, plan) for finding in (*kept, *plan.objections)]


def _is_all_clear(finding: Finding) -> bool:
    return finding.status in ("pass", "skip") and not finding.incomplete


def _aged(finding: Finding, plan: Plan) -> Finding:
    """A release that is newer than the engine's rules may well have lifted one."""
    may_be_lifted = finding.rule is not None and finding.basis in AGEING and not plan.rules_are_current
    return replace(finding, status="warn") if may_be_lifted and finding.status == "fail" else finding
