"""The frozen types that observers produce and checks read. Plugins use the names here; the rest are in the modules."""

from doctor.facts.base import GIB, Fact
from doctor.facts.finding import Finding, Fix, failed, passed, skipped, unanswered, warned
from doctor.facts.fit import Fit
from doctor.facts.report import Facts, Report, ReportSet
from doctor.facts.request import Request

__all__ = [
    "GIB",
    "Fact",
    "Facts",
    "Finding",
    "Fit",
    "Fix",
    "Report",
    "ReportSet",
    "Request",
    "failed",
    "passed",
    "skipped",
    "unanswered",
    "warned",
]
