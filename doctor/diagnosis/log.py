"""Reads a crash log or a pasted bug report, and says what went wrong first."""

from typing import Literal, TextIO

from msgspec.structs import replace

from doctor.diagnosis import mentions
from doctor.diagnosis.clues import Clue, read_row
from doctor.diagnosis.history import History
from doctor.diagnosis.messages import uncarried
from doctor.diagnosis.passages import passages
from doctor.diagnosis.sifting import notable_rows
from doctor.diagnosis.tables import Circumstance
from doctor.diagnosis.weighing import weigh
from doctor.facts import Fact, Fix
from doctor.facts.report import Confidence
from doctor.facts.runs import Failure

OPENING = 500_000  # characters in which to look for settings and hardware: servers print them as they start

Outcome = Literal["cause", "symptom", "healthy", "unknown"]


class LogReading(Fact, frozen=True, kw_only=True):
    """Its text comes from the log, so it must be redacted before it is shown."""

    outcome: Outcome
    failure: Failure | None = None  # the cause, or the first of the suspects
    suspects: tuple[Failure, ...] = ()
    misleading: tuple[str, ...] = ()  # outer errors that were seen through
    innermost: str | None = None  # the first real error or signal, when its cause is not known
    confidence: Confidence | None = None  # in `failure`
    grounds: tuple[str, ...] = ()  # what a suspicion rests on
    stage: str = ""  # the last that the server reached
    hardware: dict[str, str] = {}
    command: str = "llmdoctor check"
    opening: str = ""  # which may name the machine and its user


def read_log(stream: TextIO) -> LogReading:
    """Open the stream with `newline=""`, or each redraw of a progress bar counts as a line."""
    history, opening = History(), ""
    for passage in passages(stream):
        if len(opening) < OPENING:
            opening += "".join(f"{uncarried(passage.rows[row])}\n" for row in passage.fresh)
        for row in notable_rows(passage):
            for event in read_row(passage, row):
                history.note(event)
    clues = history.clues()
    described = "\n".join([opening, *(clue.text for clue in clues)])
    found = weigh(clues, lambda engine: mentions.least_version(engine, described))
    outcome: Outcome = "healthy" if history.started and not clues else "unknown"
    failure = found.cause or next(iter(found.suspects), None)
    return LogReading(
        outcome="cause" if found.cause else "symptom" if found.suspects else outcome,
        failure=_in_the_light_of(history.circumstances, failure) if failure else None,
        suspects=found.suspects,
        misleading=found.misleading,
        innermost=found.innermost,
        confidence=found.confidence,
        grounds=found.grounds,
        stage=history.stage,
        hardware=mentions.hardware(described),
        opening=opening,
        command=mentions.check_command(described),
    )


def _in_the_light_of(circumstances: dict[Circumstance, Clue], failure: Failure) -> Failure:
    for known, clue in circumstances.items():
        if failure.cause in known.bears_on:
            fix = Fix(f"{failure.fix.text} {known.says}. {known.fix}")
            failure = replace(failure, evidence=(*failure.evidence, clue.evidence), fix=fix)
    return failure
