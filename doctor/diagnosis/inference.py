"""Reasons from an error that no signature knows to its likely causes."""

from dataclasses import dataclass

from doctor.diagnosis.clues import Clue
from doctor.diagnosis.errors import Form
from doctor.diagnosis.subjects import Filing, filings, opening, stage_of, subjects
from doctor.diagnosis.tracebacks import Frame, is_importing
from doctor.facts import Fix
from doctor.facts.report import Confidence
from doctor.facts.runs import Failure

NEARBY_LINES = 3  # within which a program's second complaint is about its first
SUSPECTS_SHOWN = 3
# They raise errors on behalf of whoever called them.
SERVANTS = ("torch", "numpy", "pydantic", "pydantic_core", "typing_extensions")
CUT_SHORT = "Get the rest of the log first: it ends before the exception."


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
    stage: str
    filings: list[Filing]


def infer(errors: list[Clue]) -> Inference:
    """`errors` are in the order of the log, where a chain of exceptions has its innermost first."""
    innermost = max(errors, key=_weight)
    chain = [_examine(clue) for clue in _chain_from(innermost, errors)]
    earlier = [_examine(clue) for clue in reversed(errors[: errors.index(innermost)]) if not clue.outlived]
    pointed = (each for each in (*chain, *earlier) if each.filings[0].is_pointed)
    telling = chain[0] if chain[0].filings[0].by_place else next(pointed, chain[0])
    best_of_each = {each.subject.cause: each for each in reversed(telling.filings[1:]) if each.by_words}
    best_of_each.pop(telling.filings[0].subject.cause, None)
    ranked = [telling.filings[0], *sorted(best_of_each.values(), key=telling.filings.index)]
    relays = (clue.text for clue in errors if clue.error.form == Form.RELAYED and clue.error.words)
    return Inference(
        innermost=innermost,
        suspects=(_failure(chain[0], telling), *(_other_suspect(each, telling) for each in ranked[1:SUSPECTS_SHOWN])),
        confidence=_confidence(telling),
        grounds=_grounds(telling.filings[0]),
        seen_through=tuple(text for text in relays if text != innermost.text),
    )


def _weight(clue: Clue) -> tuple[bool, bool, int, int]:
    form = clue.error.form
    return form == Form.RAISED, form > Form.ANSWER and not clue.outlived, form, clue.level


def _chain_from(innermost: Clue, errors: list[Clue]) -> list[Clue]:
    """Adds the errors around the innermost, since a bare lookup that fails is often caught and explained."""
    chain = [innermost]
    for clue in errors[errors.index(innermost) + 1 :]:
        if clue.error.traceback.is_chained or clue.line - chain[-1].line <= NEARBY_LINES:
            chain.append(clue)
        elif clue.error.form == Form.RAISED:
            break
    return chain


def _examine(clue: Clue) -> _Examined:
    frames = clue.error.traceback.frames()
    answerable = [frame for frame in frames if not frame.is_standard and frame.package not in SERVANTS]
    shown = list(dict.fromkeys([*frames[-1:], *answerable[-1:]]))
    stage = "imports" if is_importing(frames) else stage_of([str(frame) for frame in frames]) or clue.stage
    if clue.error.form == Form.ANSWER or (clue.stage, stage) == ("serving", "warmup"):
        stage = "serving"
    places = [str(frame) for frame in shown]
    return _Examined(clue, shown, stage, filings(clue.error.words, places, stage))


def _confidence(examined: _Examined) -> Confidence:
    best = examined.filings[0]
    agreeing = [each for each in examined.filings if each.subject.cause == best.subject.cause]
    is_seconded = best.by_place and any(each.by_stage for each in agreeing)
    is_own_error = examined.clue.error.form >= Form.STATED and not examined.clue.outlived
    is_import = examined.stage == "imports" and best.by_stage
    return "medium" if is_own_error and (best.is_pointed or is_seconded or is_import) else "low"


def _grounds(filing: Filing) -> tuple[str, ...]:
    held = {"the error's words": filing.by_words, "the code that raised it": filing.by_place}
    return tuple(name for name, holds in (held | {"the stage of the start-up": filing.by_stage}).items() if holds)


def _failure(innermost: _Examined, telling: _Examined) -> Failure:
    subject, words = telling.filings[0].subject, telling.clue.error.words
    package = next((frame.package for frame in reversed(innermost.frames) if frame.package), None)
    evidence = dict.fromkeys([innermost.clue.evidence, *_whereabouts(innermost), telling.clue.evidence])
    return Failure(
        cause=subject.cause,
        summary=f"Suspect {subject.says}: {opening(telling.clue.text) if words else 'the traceback is cut short'}",
        evidence=tuple(evidence),
        fix=Fix(subject.fix if words else f"{CUT_SHORT} {subject.fix}"),
        subject=package if subject.cause == "engine.packages" else None,
    )


def _other_suspect(filing: Filing, examined: _Examined) -> Failure:
    subject = filing.subject
    evidence = (examined.clue.evidence,)
    return Failure(cause=subject.cause, summary=f"Suspect {subject.says}", evidence=evidence, fix=Fix(subject.fix))


def _whereabouts(examined: _Examined) -> list[str]:
    said = []
    if examined.frames:
        said.append(
            ("Raised at " if examined.clue.error.words else "Last seen at ")
            + ", called from ".join(map(str, examined.frames))
        )
    if examined.stage:
        said.append(f"It happened while {subjects().stage[examined.stage].doing}")
    return said
