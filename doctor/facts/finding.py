"""The one result type, and a constructor for each thing that a check can say."""

from typing import Literal

from doctor.facts.base import Depth, Fact

Status = Literal["pass", "warn", "fail", "skip", "error"]


class Fix(Fact, frozen=True):
    text: str
    command: str | None = None
    tried: tuple[str, ...] = ()  # flags of the engine that each pass the static checks, the nearest first


class Finding(Fact, frozen=True, kw_only=True):
    id: str = ""  # the running check's, unless it files the finding under another cause
    subject: str | None = None
    status: Status
    depth: Depth = "static"
    ignored: bool = False
    incomplete: bool = False  # a skip that leaves the question open
    summary: str
    evidence: tuple[str, ...] = ()
    fix: Fix | None = None
    caused_by: str | None = None

    @property
    def blocks(self) -> bool:
        return self.status == "fail" and not self.ignored

    @property
    def leaves_open(self) -> bool:
        return (self.incomplete or self.status == "error") and not self.ignored


def passed(summary: str, *evidence: str, subject: str | None = None, id: str = "") -> Finding:
    return Finding(id=id, status="pass", summary=summary, evidence=evidence, subject=subject)


def warned(summary: str, *evidence: str, fix: Fix | None = None, subject: str | None = None, id: str = "") -> Finding:
    return Finding(id=id, status="warn", summary=summary, evidence=evidence, fix=fix, subject=subject)


def failed(summary: str, *evidence: str, fix: Fix, subject: str | None = None, id: str = "") -> Finding:
    return Finding(id=id, status="fail", summary=summary, evidence=evidence, fix=fix, subject=subject)


def skipped(summary: str, *evidence: str, subject: str | None = None, id: str = "") -> Finding:
    """The check does not apply to this deploy."""
    return Finding(id=id, status="skip", summary=summary, evidence=evidence, subject=subject)


def unanswered(
    summary: str, *evidence: str, fix: Fix | None = None, subject: str | None = None, id: str = ""
) -> Finding:
    """The check applies but could not be made, so the verdict is at best `incomplete`."""
    return Finding(id=id, status="skip", incomplete=True, summary=summary, evidence=evidence, fix=fix, subject=subject)
