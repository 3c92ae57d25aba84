"""Matches text against the table of known messages."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from doctor.data import table
from doctor.diagnosis.phrases import Wording, squeezed, wording
from doctor.facts import Fact, Failure, Fix

Milestone = Literal["loading", "ready", "served", "stopping"]


class _Known(Fact, frozen=True, kw_only=True, forbid_unknown_fields=True):
    match: tuple[str, ...]
    says: str
    unless: str | None = None
    fatal: bool = False


class Signature(_Known, frozen=True, kw_only=True):
    """A message that proves its cause."""

    cause: str
    fix: str
    follows: tuple[str, ...] = ()


class Symptom(_Known, frozen=True, kw_only=True):
    """A message that several causes lead to."""

    suspects: tuple[str, ...]
    outer: bool = False
    blames_memory: bool = False  # rightly or not, depending on TGI's version


class Suspect(Fact, frozen=True, forbid_unknown_fields=True):
    says: str
    fix: str


class Knowledge(Fact, frozen=True, forbid_unknown_fields=True):
    signature: tuple[Signature, ...]
    symptom: tuple[Symptom, ...]
    suspect: dict[str, Suspect]
    milestone: dict[Milestone, tuple[str, ...]]


@dataclass(frozen=True)
class Recognised:
    signature: Signature
    subject: str | None

    def failure(self, *evidence: str) -> Failure:
        known = self.signature
        summary = known.says.format(subject=self.subject)
        return Failure(cause=known.cause, summary=summary, evidence=evidence, fix=Fix(known.fix), subject=self.subject)


@dataclass(frozen=True)
class Match:
    known: Signature | Symptom
    rank: int  # its place in the table
    subject: str | None
    start: int
    end: int


def knowledge() -> Knowledge:
    return table("signatures", Knowledge)


@functools.cache
def wordings() -> tuple[tuple[Wording, Signature | Symptom], ...]:
    entries: tuple[Signature | Symptom, ...] = (*knowledge().signature, *knowledge().symptom)
    return tuple((wording(source), known) for known in entries for source in known.match)


def matches(message: str) -> Iterator[Match]:
    """Causes and then symptoms, in the table's order."""
    letters = squeezed(message)
    for rank, (words, known) in enumerate(wordings()):
        if words.phrase in letters and not (known.unless and re.search(known.unless, message, re.I)):
            for found in words.regex.finditer(message):
                yield Match(known, rank, found.groupdict().get("subject"), *found.span())


def recognise(message: str) -> Recognised | None:
    """The cause that `message` proves, if any."""
    proofs = (
        Recognised(found.known, found.subject) for found in matches(message) if isinstance(found.known, Signature)
    )
    return next(proofs, None)
