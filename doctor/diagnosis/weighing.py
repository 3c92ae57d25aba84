"""Decides which of a log's clues is the cause, or failing that, which causes to suspect."""

from collections.abc import Callable
from dataclasses import dataclass

from doctor.diagnosis.clues import Clue
from doctor.diagnosis.errors import Form
from doctor.diagnosis.inference import Inference, infer
from doctor.diagnosis.levels import Level
from doctor.diagnosis.signatures import Recognised
from doctor.diagnosis.standing import standing
from doctor.diagnosis.tables import Signature, Symptom, knowledge
from doctor.facts import Fix
from doctor.facts.base import release
from doctor.facts.report import Confidence
from doctor.facts.runs import Failure

EVIDENCE_SHOWN = 4
# Healthy servers warn of optional packages and kernels that they lack. They do not warn of these.
GRAVE_WARNINGS = ("gpu.", "memory.disk", "memory.shm", "memory.vram", "model.access")
# An error about one of these may only follow from a GPU that the log has warned of.
NEED_A_GPU = ("gpu.", "attention.", "quant.supported", "dtype.", "binary.", "bitsandbytes.", "triton.")

Proof = tuple[Clue, Signature]
Sighting = tuple[Clue, Symptom]


@dataclass(frozen=True)
class Conclusion:
    cause: Failure | None = None
    suspects: tuple[Failure, ...] = ()
    misleading: tuple[str, ...] = ()
    innermost: str | None = None
    confidence: Confidence | None = None
    grounds: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Seen:
    proofs: list[Proof]
    grave: list[Proof]  # those of them that count even as warnings
    symptoms: list[Sighting]
    inference: Inference | None  # from the errors of no known kind


def weigh(clues: list[Clue], version_of: Callable[[str], tuple[int, ...]]) -> Conclusion:
    """`version_of` gives the least that an engine's version can be, by the log."""
    counted = standing(clues)
    proofs = [(clue, clue.known) for clue in counted if isinstance(clue.known, Signature)]
    errors = [clue for clue in counted if clue.level > Level.WARNING]
    unknown = [clue for clue in errors if not clue.known]
    seen = _Seen(
        proofs=proofs,
        grave=[(clue, known) for clue, known in proofs if known.cause.startswith(GRAVE_WARNINGS)],
        symptoms=[(clue, clue.known) for clue in errors if isinstance(clue.known, Symptom)],
        inference=infer(unknown) if unknown else None,
    )
    found = _from_proof(seen) or _from_symptom(seen, version_of) or _from_inference(seen)
    return found or _from_what_is_left(clues, seen)


def _from_proof(seen: _Seen) -> Conclusion | None:
    stated = [(clue, known) for clue, known in seen.proofs if clue.level > Level.WARNING]
    if not stated:
        return None
    first = max(stated, key=lambda proof: proof[0].level)
    exact = (proof for proof in stated if first[1].vague and proof[1].cause == first[1].cause and not proof[1].vague)
    return _proven(next(exact, first), seen.proofs, seen.symptoms)


def _from_symptom(seen: _Seen, version_of: Callable[[str], tuple[int, ...]]) -> Conclusion | None:
    if not seen.symptoms:
        return None
    clue, symptom = min(seen.symptoms, key=lambda pair: (pair[1].outer, pair[0].rank))
    certain = symptom.proves
    if certain and version_of(symptom.engine or "") >= release(certain.since):
        cause = Failure(cause=certain.cause, summary=certain.says, evidence=(clue.evidence,), fix=Fix(certain.fix))
        return Conclusion(cause=cause, confidence="high")
    if warned := _earlier_warning(symptom, seen.proofs):
        return _proven(warned, seen.proofs, seen.symptoms)
    if seen.inference and not certain and _says_more(seen.inference, clue, symptom):
        return None
    return _suspected(clue, symptom, seen)


def _says_more(inference: Inference, clue: Clue, symptom: Symptom) -> bool:
    inner = inference.innermost
    is_telling = inner.error.form == Form.RAISED or inference.confidence == "medium"
    if not symptom.outer:
        return is_telling and inner.line < clue.line
    # Almost any error says more than a symptom that can only suspect "an error that this log does not name".
    is_own = inner.error.form == Form.STATED and not inner.outlived
    has_frames = bool(inner.error.traceback.rows and inference.grounds)
    return is_telling or (symptom.suspects[0] == "warmup.run" and (is_own or has_frames))


def _from_inference(seen: _Seen) -> Conclusion | None:
    inference = seen.inference
    if not inference:
        return None
    error = inference.innermost
    warned = _ranked("the process met an error of no known kind", [], [error], seen.grave)
    misleading = (*inference.seen_through, *_outer(seen.symptoms))
    innermost = error.text if error.error.form > Form.ANSWER else None
    if warned and (inference.confidence == "low" or inference.suspects[0].cause.startswith(NEED_A_GPU)):
        return Conclusion(None, _distinct(*warned, *inference.suspects), misleading, innermost, "low", ("a warning",))
    suspects = _distinct(*inference.suspects, *warned)
    return Conclusion(None, suspects, misleading, innermost, inference.confidence, inference.grounds)


def _from_what_is_left(clues: list[Clue], seen: _Seen) -> Conclusion:
    outlived = [clue for clue in clues if clue.level == Level.ERROR and clue.error.form == Form.RAISED]
    if seen.grave and not any(clue.stage == "serving" for clue in outlived):
        return _proven(seen.grave[0], seen.proofs, seen.symptoms)
    return Conclusion(innermost=outlived[0].text if outlived else None)


def _distinct(*suspects: Failure) -> tuple[Failure, ...]:
    first = {suspect.cause: suspect for suspect in reversed(suspects)}
    return tuple(suspect for suspect in suspects if first[suspect.cause] is suspect)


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
    cause = Recognised(known, clue.subject).failure(*_evidence(shown))
    if first[0].level == Level.WARNING:
        return Conclusion(cause=cause, misleading=misleading, confidence="medium", grounds=("a warning",))
    return Conclusion(cause=cause, misleading=misleading, confidence="high")


def _suspected(clue: Clue, symptom: Symptom, seen: _Seen) -> Conclusion:
    error = seen.inference.innermost if seen.inference and symptom.outer else None
    inner = error if error and error.error.form >= Form.STATED else None
    suspects = _ranked(symptom.says, list(symptom.suspects), [error, clue] if error else [clue], seen.grave)
    misleading = _outer([pair for pair in seen.symptoms if inner or symptom.proves or pair[1] != symptom])
    innermost = inner.text if inner else None if symptom.outer else clue.text
    return Conclusion(None, suspects, misleading, innermost, "low", ("a symptom that several causes share",))


def _ranked(seen: str, causes: list[str], shown: list[Clue], grave: list[Proof]) -> tuple[Failure, ...]:
    """What the log warned of comes before what the symptom merely allows."""
    table = knowledge().suspect
    warned = {known.cause: clue for clue, known in reversed(grave) if known.cause in table}
    return tuple(
        Failure(
            cause=cause,
            summary=f"Suspect {table[cause].says}: {seen}",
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
