"""Decides which of a log's clues is the cause, or failing that, which causes to suspect."""

from collections.abc import Callable
from dataclasses import dataclass

from doctor.diagnosis.clues import Clue, Level
from doctor.diagnosis.signatures import Recognised
from doctor.diagnosis.tables import Signature, Symptom, knowledge
from doctor.facts import Failure, Fix, release

EVIDENCE_SHOWN = 4
# Healthy servers warn of optional packages and kernels that they lack. They do not warn of these.
GRAVE_WARNINGS = ("gpu.", "memory.disk", "memory.shm", "memory.vram", "model.access")

Proof = tuple[Clue, Signature]
Sighting = tuple[Clue, Symptom]


@dataclass(frozen=True)
class Conclusion:
    cause: Failure | None = None
    suspects: tuple[Failure, ...] = ()
    misleading: tuple[str, ...] = ()
    innermost: str | None = None


@dataclass(frozen=True)
class _Seen:
    proofs: list[Proof]
    grave: list[Proof]  # those of them that count even as warnings
    symptoms: list[Sighting]
    exception: Clue | None  # the gravest of no known kind


def weigh(clues: list[Clue], version_of: Callable[[str], tuple[int, ...]]) -> Conclusion:
    """`version_of` gives the least that an engine's version can be, by the log."""
    proofs = [(clue, clue.known) for clue in clues if isinstance(clue.known, Signature)]
    errors = [clue for clue in clues if clue.level > Level.WARNING]
    seen = _Seen(
        proofs=proofs,
        grave=[(clue, known) for clue, known in proofs if known.cause.startswith(GRAVE_WARNINGS)],
        symptoms=[(clue, clue.known) for clue in errors if isinstance(clue.known, Symptom)],
        exception=max((clue for clue in errors if not clue.known), key=lambda clue: clue.level, default=None),
    )
    return _from_proof(seen) or _from_symptom(seen, version_of) or _from_what_is_left(seen)


def _from_proof(seen: _Seen) -> Conclusion | None:
    stated = [(clue, known) for clue, known in seen.proofs if clue.level > Level.WARNING]
    return _proven(max(stated, key=lambda proof: proof[0].level), seen.proofs, seen.symptoms) if stated else None


def _from_symptom(seen: _Seen, version_of: Callable[[str], tuple[int, ...]]) -> Conclusion | None:
    if not seen.symptoms:
        return None
    clue, symptom = min(seen.symptoms, key=lambda pair: (pair[1].outer, pair[0].rank))
    certain = symptom.proves
    if certain and version_of(symptom.engine or "") >= release(certain.since):
        cause = Failure(cause=certain.cause, summary=certain.says, evidence=(clue.evidence,), fix=Fix(certain.fix))
        return Conclusion(cause=cause)
    if warned := _earlier_warning(symptom, seen.proofs):
        return _proven(warned, seen.proofs, seen.symptoms)
    exception_says_more = seen.exception and (symptom.outer or seen.exception.line < clue.line)
    if exception_says_more and not certain:
        return None
    return _suspected(clue, symptom, seen.exception, seen.grave, seen.symptoms)


def _from_what_is_left(seen: _Seen) -> Conclusion:
    if seen.exception:
        suspects = _ranked("the process raised an exception of no known kind", [], [seen.exception], seen.grave)
        return Conclusion(suspects=suspects, misleading=_outer(seen.symptoms), innermost=seen.exception.text)
    return _proven(seen.grave[0], seen.proofs, seen.symptoms) if seen.grave else Conclusion()


def _earlier_warning(symptom: Symptom, warnings: list[Proof]) -> Proof | None:
    """A warning of one of a symptom's suspects settles the matter, unless it is of the sort that is often idle."""
    for clue, known in warnings:
        if known.cause in symptom.suspects and (known.cause.startswith(GRAVE_WARNINGS) or not symptom.fatal):
            return clue, known
    return None


def _proven(first: Proof, proofs: list[Proof], symptoms: list[Sighting]) -> Conclusion:
    deeper = (proof for cause in first[1].follows for proof in proofs if proof[1].cause == cause)
    root = next(deeper, first)
    agreeing = [proof for proof in proofs if proof[1].cause == root[1].cause and proof[0].level >= root[0].level]
    # The kernel's log names the library where the server's names only the signal.
    clue, known = next((proof for proof in (root, *agreeing) if proof[0].subject), root)
    shown = [clue, *(each for each, _ in agreeing), first[0]]
    misleading = _outer([pair for pair in symptoms if not (pair[1].proves and pair[1].proves.cause == known.cause)])
    if first[1].cause != known.cause:
        misleading = (first[0].text, *misleading)
    return Conclusion(cause=Recognised(known, clue.subject).failure(*_evidence(shown)), misleading=misleading)


def _suspected(
    clue: Clue, symptom: Symptom, exception: Clue | None, grave: list[Proof], symptoms: list[Sighting]
) -> Conclusion:
    inner = exception if symptom.outer else None
    suspects = _ranked(symptom.says, list(symptom.suspects), [inner, clue] if inner else [clue], grave)
    misleading = _outer([pair for pair in symptoms if inner or symptom.proves or pair[1] != symptom])
    innermost = inner.text if inner else None if symptom.outer else clue.text
    return Conclusion(suspects=suspects, misleading=misleading, innermost=innermost)


def _ranked(seen: str, causes: list[str], shown: list[Clue], grave: list[Proof]) -> tuple[Failure, ...]:
    """What the log warned of comes before what the symptom merely allows."""
    table = knowledge().suspect
    warned = {known.cause: clue for clue, known in reversed(grave) if known.cause in table}
    return tuple(
        Failure(
            cause=cause,
            summary=f"Only a symptom is proven: {seen}. Suspect {table[cause].says}",
            evidence=_evidence([*shown, warned[cause]] if cause in warned else shown),
            fix=Fix(table[cause].fix),
        )
        for cause in dict.fromkeys([*sorted(warned, key=lambda cause: warned[cause].line), *causes])
    )


def _evidence(clues: list[Clue]) -> tuple[str, ...]:
    distinct = {clue.text: clue for clue in reversed(clues)}
    kept = [clue for clue in dict.fromkeys(clues) if distinct[clue.text] == clue][:EVIDENCE_SHOWN]
    return tuple(clue.evidence for clue in sorted(kept, key=lambda clue: clue.line))


def _outer(symptoms: list[Sighting]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(clue.text for clue, symptom in symptoms if symptom.outer))
