"""GitHub Actions' workflow commands, which put findings on a run's front page."""

from collections.abc import Iterator

from doctor.facts import Judgement
from doctor.report.wording import details, printable


def annotations(report: Judgement) -> Iterator[str]:
    for finding in report.findings:
        is_error = (finding.blocks and not finding.caused_by) or finding.leaves_open
        if is_error or finding.status == "warn" or finding.ignored:
            level = "error" if is_error else "notice" if finding.ignored else "warning"
            title = _escaped(f"llmdoctor {finding.id}").replace(":", "%3A").replace(",", "%2C")
            yield f"::{level} title={title}::{'%0A'.join(map(_escaped, [finding.summary, *details(finding)]))}"


def _escaped(text: str) -> str:
    return printable(text).replace("%", "%25")
