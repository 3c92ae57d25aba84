"""Reads a crash log or a pasted bug report, and says what went wrong first."""

from typing import Literal, TextIO

from doctor.diagnosis import mentions
from doctor.diagnosis.clues import read_row
from doctor.diagnosis.history import History
from doctor.diagnosis.messages import uncarried
from doctor.diagnosis.passages import passages
from doctor.diagnosis.sifting import notable_rows
from doctor.diagnosis.weighing import weigh
from doctor.facts import Fact, Failure

OPENING = 500_000  # characters in which to look for settings and hardware: servers print them as they start

Outcome = Literal["cause", "symptom", "healthy", "unknown"]


class LogReading(Fact, frozen=True, kw_only=True):
    """Its text comes from the log, so it must be redacted before it is shown."""

    outcome: Outcome
    failure: Failure | None = None  # the cause, or the first of the suspects
    suspects: tuple[Failure, ...] = ()
    misleading: tuple[str, ...] = ()  # outer errors that were seen through
    innermost: str | None = None  # the first real exception or signal, when its cause is not known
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
    return LogReading(
        outcome="cause" if found.cause else "symptom" if found.suspects else outcome,
        failure=found.cause or next(iter(found.suspects), None),
        suspects=found.suspects,
        misleading=found.misleading,
        innermost=found.innermost,
        hardware=mentions.hardware(described),
        opening=opening,
        command=mentions.check_command(described),
    )
