"""Matches text against the table of known messages."""

import re
from dataclasses import dataclass

from doctor.data import table
from doctor.facts import Fact, Failure, Fix


class Signature(Fact, frozen=True, forbid_unknown_fields=True):
    cause: str
    match: str
    says: str
    fix: str
    unless: str | None = None


class _Table(Fact, frozen=True):
    signature: tuple[Signature, ...]


@dataclass(frozen=True)
class Recognised:
    signature: Signature
    subject: str | None

    def failure(self, *evidence: str) -> Failure:
        known = self.signature
        summary = known.says.format(subject=self.subject)
        return Failure(cause=known.cause, summary=summary, evidence=evidence, fix=Fix(known.fix), subject=self.subject)


def signatures() -> tuple[Signature, ...]:
    return table("signatures", _Table).signature


def recognise(message: str) -> Recognised | None:
    for signature in signatures():
        found = re.search(signature.match, message, re.I)
        if found and not (signature.unless and re.search(signature.unless, message, re.I)):
            return Recognised(signature, next(filter(None, found.groupdict().values()), None))
    return None
