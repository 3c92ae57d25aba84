"""What a replay says of the findings of plugins that are not installed where it runs."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from doctor.facts import Finding, Fix, unanswered
from doctor.pipeline.plugins import ORDER
from doctor.plugin import Check

INSTALL_IT = Fix("Install the plugin that made this finding, and replay again.")
NOT_RETESTED = "Not retested, as its plugin is not installed: "
OF_OBSERVERS = "plugin."  # their crashes are among the facts, and need no plugin to be replayed


def of_absent_plugins(recorded: Sequence[Finding], checks: Sequence[Check]) -> Iterator[Finding]:
    """Yields each recorded finding that cannot be made again. One that kept the deploy from a go stays open."""
    for finding in recorded:
        if not _is_absent(finding, checks):
            continue
        if finding.status in ("fail", "error") or finding.incomplete:
            summary = NOT_RETESTED + finding.summary.removeprefix(NOT_RETESTED)
            carried = unanswered(summary, *finding.evidence, fix=INSTALL_IT)
        else:
            carried = replace(finding, status="skip" if finding.status == "pass" else finding.status)
        yield replace(carried, id=finding.id, subject=finding.subject, plugin=finding.plugin)


def _is_absent(finding: Finding, checks: Sequence[Check]) -> bool:
    if finding.plugin:
        return all(check.plugin != finding.plugin for check in checks)
    # A report of 0.1.0 names no plugin, so only an id can show one.
    is_known = finding.id in ORDER or any(check.id == finding.id for check in checks)
    return not (is_known or finding.id.startswith(OF_OBSERVERS))
