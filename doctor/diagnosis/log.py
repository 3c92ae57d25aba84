"""Reads a crash log or a pasted bug report, and says what went wrong first."""

from typing import Literal, TextIO

from msgspec.structs import asdict, replace

from doctor.diagnosis import mentions
from doctor.diagnosis.clues import Clue, read_row
from doctor.diagnosis.conclusion import Conclusion, conclude
from doctor.diagnosis.history import History
from doctor.diagnosis.messages import without_prefix
from doctor.diagnosis.passages import passages
from doctor.diagnosis.prefilter import notable_rows
from doctor.diagnosis.tables import Circumstance
from doctor.facts import Fix
from doctor.facts.runs import Failure

OPENING = 500_000  # characters in which to look for settings and hardware: servers print them as they start

Outcome = Literal["cause", "symptom", "healthy", "unknown"]


class LogReading(Conclusion, frozen=True, kw_only=True):
    """The diagnosis of a log. Its text comes from the log, so it must be redacted before it is shown."""

    outcome: Outcome
    failure: Failure | None = None  # the cause, or the first of the suspects
    stage: str | None = None  # the last that the server reached
    hardware: dict[str, str] = {}
    command: str = "llmdoctor check"
    opening: str = ""  # which may name the machine and its user


def read_log(stream: TextIO) -> LogReading:
    """Diagnoses a log. Open the stream with `newline=""`, or each redraw of a progress bar counts as a line."""
    history, opening = History(), ""
    for passage in passages(stream):
        if len(opening) < OPENING:
            opening += "".join(f"{without_prefix(passage.rows[row])}\n" for row in passage.fresh)
        for row in notable_rows(passage):
            for event in read_row(passage, row):
                history.note(event)
    clues = history.clues()
    described = "\n".join([opening, *(clue.text for clue in clues)])
    found = conclude(clues, lambda engine: mentions.least_version(engine, described))
    outcome: Outcome = "healthy" if history.started and not clues else "unknown"
    if failure := found.cause or next(iter(found.suspects), None):
        outcome = "cause" if found.cause else "symptom"
    return LogReading(
        outcome=outcome,
        failure=_with_circumstances(history.circumstances, failure) if failure else None,
        **asdict(found),
        stage=history.stage,
        hardware=mentions.hardware(described),
        opening=opening,
        command=mentions.check_command(described),
    )


def _with_circumstances(circumstances: dict[Circumstance, Clue], failure: Failure) -> Failure:
    for known, clue in circumstances.items():
        if failure.cause in known.bears_on:
            fix = Fix(f"{failure.fix.text} {known.says}. {known.fix}")
            failure = replace(failure, evidence=(*failure.evidence, clue.evidence), fix=fix)
    return failure
