"""Decides which of a log's clues is the cause, or failing that, which causes to suspect."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from doctor.diagnosis.clues import Clue
from doctor.diagnosis.errors import ErrorForm
from doctor.diagnosis.inference import Inference, infer
from doctor.diagnosis.levels import Level
from doctor.diagnosis.signatures import Recognised
from doctor.diagnosis.tables import Signature, Symptom, knowledge
from doctor.facts import Fact, Fix
from doctor.facts.base import release
from doctor.facts.report import Confidence
from doctor.facts.runs import Failure

EVIDENCE_SHOWN = 4
# Healthy servers warn of optional packages and kernels that they lack. They do not warn of these.
SEVERE_WARNINGS = ("gpu.", "memory.disk", "memory.shm", "memory.vram", "model.access")
# An error about one of these may only follow from a GPU that the log has warned of.
NEED_A_GPU = ("gpu.", "attention.", "quant.supported", "dtype.", "binary.", "bitsandbytes.", "triton.")

Proof = tuple[Clue, Signature]
SeenSymptom = tuple[Clue, Symptom]
VersionOf = Callable[[str], tuple[int, ...] | None]  # the least that an engine's version can be, by the log
OPTIONAL_PARTS = ("engine.packages", "binary.links", "attention.", "bitsandbytes.")


class Conclusion(Fact, frozen=True):
    cause: Failure | None = None
    suspects: tuple[Failure, ...] = ()
    misleading: tuple[str, ...] = ()  # outer errors that were seen through
    innermost: str | None = None  # the first real error or signal, when its cause is not known
    confidence: Confidence | None = None  # in the cause, or the first of the suspects
    grounds: tuple[str, ...] = ()  # what a suspicion rests on


@dataclass(frozen=True)
class _Seen:
    proofs: list[Proof]
    severe: list[Proof]  # those of them that count even as warnings
    symptoms: list[SeenSymptom]
    inference: Inference | None  # from the errors of no known kind


def conclude(clues: list[Clue], version_of: VersionOf, may_be_split: bool) -> Conclusion:
    counted = _demote_survived(clues)
    proofs = [(clue, clue.known) for clue in counted if isinstance(clue.known, Signature)]
    errors = [clue for clue in counted if clue.level > Level.WARNING]
    unknown = [clue for clue in errors if not clue.known]
    seen = _Seen(
        proofs=proofs,
        severe=[(clue, known) for clue, known in proofs if known.cause.startswith(SEVERE_WARNINGS)],
        symptoms=[(clue, clue.known) for clue in errors if isinstance(clue.known, Symptom)],
        inference=infer(unknown, may_be_split) if unknown else None,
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


def _from_symptom(seen: _Seen, version_of: VersionOf) -> Conclusion | None:
    if not seen.symptoms:
        return None
    clue, symptom = min(seen.symptoms, key=lambda pair: (pair[1].outer, pair[0].rank))
    certain = symptom.proves
    version = version_of(symptom.engine) if certain and symptom.engine else None
    if certain and version and version >= release(certain.since):
        cause = Failure(cause=certain.cause, summary=certain.says, evidence=(clue.evidence,), fix=Fix(certain.fix))
        return Conclusion(cause=cause, confidence="high")
    if warned := _earlier_warning(symptom, seen.proofs):
        return _proven(warned, seen.proofs, seen.symptoms)
    if seen.inference and not certain and _says_more(seen.inference, clue, symptom):
        return None
    return _suspected(clue, symptom, seen)


def _says_more(inference: Inference, clue: Clue, symptom: Symptom) -> bool:
    inner = inference.innermost
    is_decisive = inner.error.form == ErrorForm.RAISED or inference.confidence == "medium"
    if not symptom.outer:
        return is_decisive and inner.line < clue.line
    # Almost any error says more than a symptom that can only suspect "an error that this log does not name".
    is_own = inner.error.form == ErrorForm.STATED and not inner.survived
    has_frames = bool(inner.error.traceback.rows and inference.grounds)
    return is_decisive or (symptom.suspects[0] == "warmup.run" and (is_own or has_frames))


def _from_inference(seen: _Seen) -> Conclusion | None:
    inference = seen.inference
    if not inference:
        return None
    error = inference.innermost
    warned = _ranked("the process met an error of no known kind", [], [error], seen.severe)
    misleading = (*inference.seen_through, *_outer(seen.symptoms))
    innermost = error.text if error.error.form > ErrorForm.ANSWER else None
    if warned and (inference.confidence == "low" or inference.suspects[0].cause.startswith(NEED_A_GPU)):
        return Conclusion(None, _distinct(*warned, *inference.suspects), misleading, innermost, "low", ("a warning",))
    suspects = _distinct(*inference.suspects, *warned)
    return Conclusion(None, suspects, misleading, innermost, inference.confidence, inference.grounds)


def _from_what_is_left(clues: list[Clue], seen: _Seen) -> Conclusion:
    survived = [clue for clue in clues if clue.level == Level.ERROR and clue.error.form == ErrorForm.RAISED]
    if seen.severe and not any(clue.stage == "serving" for clue in survived):
        return _proven(seen.severe[0], seen.proofs, seen.symptoms)
    return Conclusion(innermost=survived[0].text if survived else None)


def _distinct(*suspects: Failure) -> tuple[Failure, ...]:
    first = {suspect.cause: suspect for suspect in reversed(suspects)}
    return tuple(suspect for suspect in suspects if first[suspect.cause] is suspect)


def _earlier_warning(symptom: Symptom, warnings: list[Proof]) -> Proof | None:
    """Finds a warning of one of a symptom's suspects, unless it is of the sort that is often harmless."""
    for clue, known in warnings:
        if known.cause in symptom.suspects and (known.cause.startswith(SEVERE_WARNINGS) or not symptom.fatal):
            return clue, known
    return None


def _proven(first: Proof, proofs: list[Proof], symptoms: list[SeenSymptom]) -> Conclusion:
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
    inner = error if error and error.error.form >= ErrorForm.STATED else None
    suspects = _ranked(symptom.says, list(symptom.suspects), [error, clue] if error else [clue], seen.severe)
    misleading = _outer([pair for pair in seen.symptoms if inner or symptom.proves or pair[1] != symptom])
    innermost = inner if symptom.outer else clue
    text = innermost.text if innermost else None
    return Conclusion(None, suspects, misleading, text, "low", ("a symptom that several causes share",))


def _ranked(seen: str, causes: list[str], shown: list[Clue], severe: list[Proof]) -> tuple[Failure, ...]:
    """Lists the suspects, with what the log warned of before what the symptom merely allows."""
    table = knowledge().suspect
    warned = {known.cause: clue for clue, known in reversed(severe) if known.cause in table}
    return tuple(
        Failure(
            cause=cause,
            summary=f"Suspect {table[cause].says}: {seen}",
            evidence=_evidence([*shown, warned[cause]] if cause in warned else shown),
            fix=Fix(table[cause].confirm),
        )
        for cause in dict.fromkeys([*sorted(warned, key=lambda cause: warned[cause].line), *causes])
    )


def _evidence(clues: list[Clue]) -> tuple[str, ...]:
    distinct = {clue.text: clue for clue in reversed(clues)}
    kept = [clue for clue in dict.fromkeys(clues) if distinct[clue.text] == clue][:EVIDENCE_SHOWN]
    return tuple(clue.evidence for clue in sorted(kept, key=lambda clue: clue.line))


def _outer(symptoms: list[SeenSymptom]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(clue.text for clue, symptom in symptoms if symptom.outer))


def _demote_survived(clues: list[Clue]) -> list[Clue]:
    """Makes warnings of the errors that the server survived, unless it failed and nothing else says why."""
    errors = [clue for clue in clues if clue.level > Level.WARNING]
    raised = [clue for clue in errors if clue.error.form == ErrorForm.RAISED and not clue.is_outer]
    is_blameless = _are_survived_errors_blameless(errors, raised)
    unexplained_at = raised[0].line if raised and not raised[0].known else 0

    def is_harmless(clue: Clue) -> bool:
        if clue.survived:
            return is_blameless
        return clue.line < unexplained_at and _is_said_in_passing(clue)

    return [replace(clue, level=Level.WARNING) if is_harmless(clue) else clue for clue in clues]


def _are_survived_errors_blameless(errors: list[Clue], raised: list[Clue]) -> bool:
    is_explained = any(not clue.survived and (clue in raised or (clue.known and not clue.is_outer)) for clue in errors)
    has_failed = any(not clue.survived or (clue in raised and not clue.keeps_logging) for clue in errors)
    return is_explained or not has_failed


def _is_said_in_passing(clue: Clue) -> bool:
    """Tells whether a library only mentions what it cannot import or use, and then does without it."""
    if not isinstance(clue.known, Signature) or clue.is_fatal or not clue.known.cause.startswith(OPTIONAL_PARTS):
        return False
    return clue.level == Level.PLAIN or clue.keeps_logging
