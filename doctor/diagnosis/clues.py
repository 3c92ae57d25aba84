"""What one row of a log says: a known message, an unknown exception, or how far the server got."""

import enum
import functools
import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass

from doctor.diagnosis.messages import Message, bare, readings
from doctor.diagnosis.passages import Passage
from doctor.diagnosis.phrases import squeezed, wording
from doctor.diagnosis.signatures import Match, matches
from doctor.diagnosis.tables import Milestone, Signature, Symptom, engine_logs, knowledge

SHOWN = 300

_EXCEPTION = re.compile(r"(?<![\w.])(?:[a-z_][\w.]{0,80}\.)?(?:[A-Z]\w{0,60}Error|\w{0,60}Exception)(?:: |:?$)")
_LEVEL = re.compile(
    r"""(?P<error>\b(?:ERROR|CRITICAL|FATAL)\b | "(?:level|severity)":\ ?"(?:error|fatal) )
      | (?P<warning>\bWARN(?:ING)?\b | [Ww]arning: | "(?:level|severity)":\ ?"warn | \bW\d{4}\ | \[W[\d\ ] )
      | (?P<info>\b(?:INFO|DEBUG|TRACE)\b | "(?:level|severity)":\ ?"(?:info|debug) )""",
    re.X,
)
_TOLERATED = re.compile(
    r"(could not|failed to|unable to) (import|load plugin)|fall(ing|s)? ?back|skipping|ignor(ed|ing)\b|retrying", re.I
)
# Source code in a traceback, and NCCL's search for optional plugins, quote errors that did not happen.
_NOT_A_MESSAGE = re.compile(r'(raise|assert|except) |f"|warnings\.warn\(|logger\.\w+\(|File "|[│❱]|.{0,80}NCCL INFO')
# A user's prompt may hold any text at all. Each engine's logs.toml adds to this and the next.
_REQUEST = r"\bprompt: ['\"]"
# One client's mistake, or the noise of an orderly exit.
_HARMLESS = "maximum context length|ClientDisconnect|(Cancelled|RequestValidation|Template|BadRequest)Error"


@functools.cache
def _requests() -> re.Pattern[str]:
    return re.compile("|".join([_REQUEST, *(each for logs in engine_logs().values() for each in logs.requests)]))


@functools.cache
def _harmless() -> re.Pattern[str]:
    return re.compile("|".join([_HARMLESS, *(each for logs in engine_logs().values() for each in logs.client_errors)]))


class Level(enum.IntEnum):
    WARNING = 0  # or less: the program meant to go on
    PLAIN = 1
    ERROR = 2


@dataclass(frozen=True)
class Clue:
    line: int
    text: str
    level: Level
    known: Signature | Symptom | None = None  # None for an exception that the table does not know
    subject: str | None = None
    rank: int = 0

    @property
    def evidence(self) -> str:
        return f"Line {self.line}: {self.text}"


def read_row(passage: Passage, row: int) -> Iterator[Clue | Milestone]:
    line = passage.numbers[row]
    text, line_start = passage.rows[row], passage.rows[bisect_left(passage.numbers, line)]
    if _NOT_A_MESSAGE.match(bare(text)) or _requests().search(line_start):
        return
    messages = readings(passage, row)
    clue = _clue(messages, line, line_start)
    milestone = next(filter(None, map(_milestone, messages)), None)
    # Where line ends were lost, one row holds both. A warning is forgiven by the milestone; an error is not.
    events = (milestone, clue) if clue and clue.level == Level.ERROR else (clue, milestone)
    yield from filter(None, events)


def _clue(messages: list[Message], line: int, line_start: str) -> Clue | None:
    likeliest = messages[0]
    raised = _EXCEPTION.search(likeliest.text, likeliest.start, likeliest.end)
    found = [(match, message) for message in messages if (match := _match(message, to_the_end=bool(raised)))]
    if found:
        match, message = min(found, key=lambda pair: pair[0].rank)
        level = _level(message.text[: match.end], line_start, fatal=match.known.fatal)
        return Clue(line, _trimmed(message.text, match), level, match.known, match.subject, match.rank)
    if raised and not _harmless().search(likeliest.text):
        level = _level(likeliest.text[: raised.end()], line_start, fatal=False)
        return Clue(line, _printable(bare(likeliest.text[raised.start() :]))[:SHOWN], level)
    return None


def _match(message: Message, to_the_end: bool) -> Match | None:
    """A match must touch the row itself, unless the row opens an exception whose message runs on."""
    end = len(message.text) if to_the_end else message.end
    return next((match for match in matches(message.text) if match.start < end and match.end > message.start), None)


def _level(lead: str, line_start: str, fatal: bool) -> Level:
    """`lead` is the message up to the end of what was recognised."""
    stated = [*_LEVEL.finditer(lead)][-1:] or [*_LEVEL.finditer(line_start)][:1]
    name = stated[0].lastgroup if stated else None
    raised = _EXCEPTION.search(lead)
    if fatal or name == "error":
        return Level.ERROR
    if name == "warning" or _TOLERATED.search(lead, 0, raised.start() if raised else len(lead)):
        return Level.WARNING
    if name == "info":  # supervisors pass on a child's traceback at this level
        return Level.PLAIN if raised else Level.WARNING
    return Level.ERROR if raised else Level.PLAIN


def _milestone(message: Message) -> Milestone | None:
    letters = squeezed(message.text)
    for name, sources in knowledge().milestone.items():
        for words in map(wording, sources):
            found = words.regex.finditer(message.text) if words.phrase in letters else ()
            if any(each.start() < message.end and each.end() > message.start for each in found):
                return name
    return None


def _trimmed(text: str, match: Match) -> str:
    shown = bare(text)
    at = max(0, shown.find(text[match.start : match.end]))
    start = 0 if at + match.end - match.start <= SHOWN else max(0, at - SHOWN // 3)
    return (
        ("..." if start else "") + _printable(shown[start : start + SHOWN]) + ("..." if shown[start + SHOWN :] else "")
    )


def _printable(text: str) -> str:
    return " ".join("".join(letter if letter.isprintable() else " " for letter in text).split())
