"""Matches text against the table of known messages."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from doctor.diagnosis.phrases import LogPattern, letters_of, log_pattern
from doctor.diagnosis.tables import Known, Signature, knowledge
from doctor.facts import Fix
from doctor.facts.runs import Failure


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
    known: Known
    rank: int  # its place in the table
    subject: str | None
    start: int
    end: int


@functools.cache
def wordings() -> tuple[tuple[LogPattern, Known], ...]:
    return tuple((log_pattern(source), known) for known in knowledge().entries for source in known.match)


def matches(message: str) -> Iterator[Match]:
    """Yields causes, then symptoms and then circumstances, in the table's order."""
    letters = letters_of(message)
    for rank, (words, known) in enumerate(wordings()):
        if words.phrase in letters and not (known.unless and re.search(known.unless, message, re.I)):
            for found in words.regex.finditer(message):
                yield Match(known, rank, found.groupdict().get("subject"), *found.span())


def recognise(message: str) -> Recognised | None:
    """Gives the cause that `message` proves, if any."""
    proofs = (Recognised(each.known, each.subject) for each in matches(message) if isinstance(each.known, Signature))
    return next(proofs, None)
