"""Fills in what an older release's reports said only in prose."""

from msgspec.structs import replace

from doctor.facts import Report
from doctor.facts.library import Library
from doctor.facts.stack import Requirement


def migrated(report: Report) -> Report:
    stack = report.facts.stack
    stack = replace(
        stack,
        libraries=tuple(map(_library, stack.libraries)),
        transformers_requires=tuple(map(_requirement, stack.transformers_requires)),
    )
    return replace(report, facts=replace(report.facts, stack=stack))


def _library(library: Library) -> Library:
    if library.unreadable == "it is truncated":
        return replace(library, defect="truncated")
    return replace(library, defect="foreign") if "not a 64-bit" in (library.unreadable or "") else library


def _requirement(requirement: Requirement) -> Requirement:
    return replace(requirement, at_import=True) if requirement.needed_for == "importing transformers" else requirement
