"""Reasons from an error that no signature knows to its likely causes."""

import re
from dataclasses import dataclass

from doctor.diagnosis.clues import Clue
from doctor.diagnosis.errors import ErrorForm
from doctor.diagnosis.subjects import Classification, classify, opening, stage_of, subjects
from doctor.diagnosis.tracebacks import Frame, is_importing
from doctor.diagnosis.wrappers import unwrapped
from doctor.facts import Fix
from doctor.facts.report import Confidence
from doctor.facts.runs import Failure

NEARBY_LINES = 3  # within which a program's second complaint is about its first
SUSPECTS_SHOWN = 3
# They raise errors on behalf of whoever called them.
HELPER_PACKAGES = ("torch", "numpy", "pydantic", "pydantic_core", "typing_extensions")
CUT_SHORT = "Get the rest of the log first: it ends before the exception."

_NATIVE_PLACE = re.compile(r"[\w./-]{1,200}\.(?:c|cc|cpp|cu|cuh|h|m|go|rs):\d+")


@dataclass(frozen=True)
class Inference:
    innermost: Clue
    suspects: tuple[Failure, ...]
    confidence: Confidence
    grounds: tuple[str, ...]  # empty when nothing points to any subject
    seen_through: tuple[str, ...]


@dataclass(frozen=True)
class _Examined:
    clue: Clue
    frames: list[Frame]  # the one that raised it, and then the one that answers for that
    stage: str | None
    classified: list[Classification]


def infer(errors: list[Clue], may_be_split: bool) -> Inference:
    """Ranks the likely causes of errors in the log's order, where a chain of exceptions has its innermost first."""
    innermost = max(errors, key=_weight)
    chain = [_examine(clue, may_be_split) for clue in _chain_from(innermost, errors)]
    before = reversed(errors[: errors.index(innermost)])
    earlier = [_examine(clue, may_be_split) for clue in before if not clue.survived]
    specific = (each for each in (*chain, *earlier) if each.classified[0].is_specific)
    decisive = chain[0] if chain[0].classified[0].by_place else next(specific, chain[0])
    best_of_each = {each.subject.cause: each for each in reversed(decisive.classified[1:]) if each.by_words}
    best_of_each.pop(decisive.classified[0].subject.cause, None)
    ranked = [decisive.classified[0], *sorted(best_of_each.values(), key=decisive.classified.index)]
    relays = (clue.text for clue in errors if clue.error.form == ErrorForm.RELAYED and clue.error.words)
    return Inference(
        innermost=innermost,
        suspects=(_failure(chain[0], decisive), *(_other_suspect(each, decisive) for each in ranked[1:SUSPECTS_SHOWN])),
        confidence=_confidence(decisive),
        grounds=_grounds(decisive.classified[0]),
        seen_through=tuple(text for text in relays if text != innermost.text),
    )


def _weight(clue: Clue) -> tuple[bool, bool, int, int]:
    form = clue.error.form
    return form == ErrorForm.RAISED, form > ErrorForm.ANSWER and not clue.survived, form, clue.level


def _chain_from(innermost: Clue, errors: list[Clue]) -> list[Clue]:
    """Adds the errors around the innermost, since a bare lookup that fails is often caught and explained."""
    chain = [innermost]
    for clue in errors[errors.index(innermost) + 1 :]:
        if clue.error.traceback.is_chained or clue.line - chain[-1].line <= NEARBY_LINES:
            chain.append(clue)
        elif clue.error.form == ErrorForm.RAISED:
            break
    return chain


def _examine(clue: Clue, may_be_split: bool) -> _Examined:
    frames = clue.error.traceback.frames()
    responsible = [frame for frame in frames if not frame.is_standard and frame.package not in HELPER_PACKAGES]
    shown = list(dict.fromkeys([*frames[-1:], *responsible[-1:]]))
    stage = "imports" if is_importing(frames) else stage_of([str(frame) for frame in frames]) or clue.stage
    if clue.error.form == ErrorForm.ANSWER or (clue.stage, stage) == ("serving", "warmup"):
        stage = "serving"
    places = [str(frame) for frame in shown] or _NATIVE_PLACE.findall(clue.error.words)
    return _Examined(clue, shown, stage, classify(clue.error.words, places, stage, may_be_split))


def _confidence(examined: _Examined) -> Confidence:
    best = examined.classified[0]
    agreeing = [each for each in examined.classified if each.subject.cause == best.subject.cause]
    is_confirmed = best.by_place and any(each.by_stage for each in agreeing)
    is_own_error = examined.clue.error.form >= ErrorForm.STATED and not examined.clue.survived
    is_import = examined.stage == "imports" and best.by_stage
    return "medium" if is_own_error and (best.is_specific or is_confirmed or is_import) else "low"


def _grounds(classification: Classification) -> tuple[str, ...]:
    held = {"the error's words": classification.by_words, "the code that raised it": classification.by_place}
    return tuple(
        name for name, holds in (held | {"the stage of the start-up": classification.by_stage}).items() if holds
    )


def _failure(innermost: _Examined, decisive: _Examined) -> Failure:
    subject, words = decisive.classified[0].subject, decisive.clue.error.words
    error = opening(unwrapped(decisive.clue.text)) if words else "the traceback is cut short"
    package = next((frame.package for frame in reversed(innermost.frames) if frame.package), None)
    evidence = dict.fromkeys([innermost.clue.evidence, *_location(innermost), decisive.clue.evidence])
    return Failure(
        cause=subject.cause,
        summary=f"Suspect {subject.says}: {error}",
        evidence=tuple(evidence),
        fix=Fix(subject.confirm if words else f"{CUT_SHORT} {subject.confirm}"),
        subject=package if subject.cause == "engine.packages" else None,
    )


def _other_suspect(classification: Classification, examined: _Examined) -> Failure:
    subject = classification.subject
    evidence = (examined.clue.evidence,)
    return Failure(cause=subject.cause, summary=f"Suspect {subject.says}", evidence=evidence, fix=Fix(subject.confirm))


def _location(examined: _Examined) -> list[str]:
    said = []
    if examined.frames:
        verb = "Raised" if examined.clue.error.words else "Last seen"
        said.append(f"{verb} at {', called from '.join(map(str, examined.frames))}")
    if examined.stage:
        said.append(f"It happened while {subjects().stage[examined.stage].doing}")
    return said
