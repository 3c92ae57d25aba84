"""The phrases that every output format shares."""

import re
from collections import Counter

from doctor.facts import Report

CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ufffe\uffff]")
PROVEN_AT = {
    "static": "The static checks passed",
    "probe": "The checks passed and the chosen kernels ran",
    "warmup": "The model loaded, ran and answered sanely",
}


def printable(text: str) -> str:
    """Text from a model or a log must not move the cursor, or start a line of its own."""
    return CONTROL_CHARACTERS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def headline(report: Report) -> str:
    if report.verdict == "fail":
        return "This deploy will not work"
    if report.verdict == "incomplete":
        return "Nothing failed, but the question was not answered"
    if any(finding.ignored and finding.status == "fail" for finding in report.findings):
        return "Nothing failed but what you chose to ignore"
    return PROVEN_AT[report.depth_reached] + (", with warnings" if report.verdict == "warn" else "")


def deploy(report: Report) -> list[str]:
    plan = report.plan
    names = Counter(gpu.name for gpu in plan.gpus)
    hardware = ", ".join(name if count == 1 else f"{count} x {name}" for name, count in names.items())
    parts = [
        f"{plan.engine} {plan.engine_version or ''}".strip(),
        plan.quantization and plan.quantization.method,
        plan.dtype if report.facts.model is None or report.facts.model.shape else None,
        plan.attention and plan.attention.name,
        hardware or ("CPU" if plan.device == "cpu" else "no usable GPU"),
    ]
    return [part for part in parts if part]


def tally(report: Report) -> str:
    counts = Counter("ignored" if finding.ignored else finding.status for finding in report.findings)
    words = {
        "fail": "failed",
        "error": "crashed",
        "warn": "warned",
        "ignored": "ignored",
        "pass": "passed",
        "skip": "skipped",
    }
    depth = f"depth {report.depth_reached}"
    if report.depth_reached != report.depth_requested:
        depth += f" ({report.depth_requested} was asked for)"
    return ", ".join(f"{counts[status]} {word}" for status, word in words.items() if counts[status]) + f"; {depth}"
