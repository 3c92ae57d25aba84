"""What one row of a log says: a known message, an error of no known kind, or how far the server got."""

import functools
import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass

from doctor.diagnosis.errors import Error, ErrorForm, error_at, quoted
from doctor.diagnosis.levels import EXCEPTION, Level, has_normal_record, level_of
from doctor.diagnosis.messages import Message, bare, readings
from doctor.diagnosis.passages import AHEAD, Passage
from doctor.diagnosis.phrases import letters_of, log_pattern
from doctor.diagnosis.signatures import Match, matches
from doctor.diagnosis.tables import Known, Milestone, Signature, Symptom, engine_logs, knowledge
from doctor.diagnosis.wrappers import reason_start

SHOWN = 300
UNKNOWN_SHOWN = 600  # an error of no known kind has only its own words to explain it
LAST_ROWS = 6

_REASON = re.compile(r"""\w*(?:: +| ['"]|" \w+=")(?!Traceback|exit (?:status|code))(\S+ .*)""")
# Source code in a traceback, and NCCL's search for optional plugins, quote errors that did not happen.
_NOT_A_MESSAGE = re.compile(
    r'(raise|assert|except) |f"|warnings\.warn\(|logger\.\w+\(|[│❱]|-*> *\d+ |\d+ {4}|.{0,80}NCCL INFO'
)
# A user's prompt may hold any text at all. Each engine's logs.toml adds to this and the next.
_REQUEST = r"\bprompt: ['\"]"
_CLIENT_ERROR = "maximum context length|ClientDisconnect|(RequestValidation|Template|BadRequest)Error"
_LEAVING = re.compile("CancelledError")  # the noise of an orderly exit


@functools.cache
def _requests() -> re.Pattern[str]:
    return re.compile("|".join([_REQUEST, *(each for logs in engine_logs().values() for each in logs.requests)]))


@functools.cache
def _client_errors() -> re.Pattern[str]:
    own = (each for logs in engine_logs().values() for each in logs.client_errors)
    return re.compile("|".join([_CLIENT_ERROR, *own]))


@dataclass(frozen=True)
class Reached:
    milestone: Milestone
    line: int


@dataclass(frozen=True)
class Clue:
    line: int
    text: str
    level: Level
    error: Error
    known: Known | None = None  # None for an error that the tables do not know
    subject: str | None = None
    rank: int = 0
    keeps_logging: bool = False  # the next rows hold an ordinary record
    stage: str | None = None  # how far the server had got
    survived: bool = False  # it seems to have gone on

    @property
    def evidence(self) -> str:
        return f"Line {self.line}: {self.text}"

    @property
    def is_fatal(self) -> bool:
        return self.error.fatal or bool(self.known and self.known.fatal)

    @property
    def is_outer(self) -> bool:
        return isinstance(self.known, Symptom) and self.known.outer


def read_row(passage: Passage, row: int) -> Iterator[Clue | Reached]:
    line = passage.numbers[row]
    text, line_start = passage.rows[row], passage.rows[bisect_left(passage.numbers, line)]
    if _NOT_A_MESSAGE.match(bare(text)) or _requests().search(line_start):
        return
    messages = readings(passage, row)
    clues = list(_clues(passage, row, messages, line_start))
    milestone = next(filter(None, map(_milestone, messages)), None)
    if milestone == "failed":
        answer = _unknown(Error(ErrorForm.ANSWER, bare(text)), line, keeps_logging=False)
        yield from (*clues, answer)
        return
    reached = [Reached(milestone, line)] if milestone else []
    # Where line ends were lost, one row holds both. A warning is forgiven by the milestone; an error is not.
    has_error = any(clue.level == Level.ERROR for clue in clues)
    yield from reached if has_error else clues
    yield from clues if has_error else reached


def _clues(passage: Passage, row: int, messages: list[Message], line_start: str) -> Iterator[Clue]:
    line, error = passage.numbers[row], error_at(passage, row, line_start)
    raised = EXCEPTION.search(messages[0].text, messages[0].start, messages[0].end)
    is_frame = 'File "' in passage.rows[row][:200] and not raised
    found = [(match, each) for each in messages if not is_frame and (match := _match(each, bool(raised)))]
    if not (found or error):
        return
    keeps_logging = has_normal_record(passage.rows[row + 1 : row + AHEAD])
    if found:
        match, message = min(found, key=lambda pair: pair[0].rank)
        level = Level.ERROR if match.known.fatal else level_of(message.text[: match.end], line_start)
        text = _trimmed(message.text, match)
        yield Clue(line, text, level, error or quoted(text), match.known, match.subject, match.rank, keeps_logging)
        if level > Level.WARNING and (reason := _reason(match, passage.rows[row])):
            yield _unknown(quoted(reason), line, keeps_logging=False)
    elif error and not _is_harmless(error, passage.rows[row]):
        # With neither a level nor the form of an error, a complaint counts only among the last words of a log.
        is_in_passing = (error.form, error.level) == (ErrorForm.STATED, Level.PLAIN) and row + LAST_ROWS < len(
            passage.rows
        )
        keeps_logging |= is_in_passing
        yield _unknown(error, line, keeps_logging, row_text=passage.rows[row])


def _is_harmless(error: Error, row: str) -> bool:
    """Tells one client's mistake from the same error at start-up, which ends the program."""
    said = f"{row} {error.words}"
    return bool(_LEAVING.search(said) or (_client_errors().search(said) and not error.traceback.ended_the_program))


def _unknown(error: Error, line: int, keeps_logging: bool, row_text: str = "") -> Clue:
    text = _printable(error.words or bare(row_text))[:UNKNOWN_SHOWN]
    return Clue(line, text, error.level, error, keeps_logging=keeps_logging)


def _reason(match: Match, row: str) -> str | None:
    """Gives what a message of failure quotes as its reason, after all the wrappers on its row."""
    if not (isinstance(match.known, Symptom) and match.known.quotes):
        return None
    text = bare(row)
    reason = _REASON.match(text, max((each.end for each in matches(text)), default=len(text)))
    return reason[1] if reason else None


def _match(message: Message, opens_exception: bool) -> Match | None:
    """Finds a match that touches the row itself, or that explains an exception there whose message runs on."""
    for match in _innermost_first(message.text):
        may_follow = opens_exception and not (isinstance(match.known, Symptom) and match.known.outer)
        if match.end > message.start and (may_follow or match.start < message.end):
            return match
    return None


def _innermost_first(text: str) -> list[Match]:
    """Orders the matches as the table does, except that a cause in a wrapper gives way to one in its reason."""
    found = list(matches(text))
    causes = [each for each in found if isinstance(each.known, Signature)]
    if len({each.known.id for each in causes}) < 2:
        return found
    message = bare(text)
    reason = text.find(message) + reason_start(message)
    inner = [each for each in causes if each.end > reason]
    return [*inner, *(each for each in found if each not in inner)]


def _milestone(message: Message) -> Milestone | None:
    letters = letters_of(message.text)
    for name, sources in knowledge().milestone.items():
        for words in map(log_pattern, sources):
            found = words.regex.finditer(message.text) if words.phrase in letters else ()
            if any(each.start() < message.end and each.end() > message.start for each in found):
                return name
    return None


def _trimmed(text: str, match: Match) -> str:
    shown = bare(text)
    at = max(0, shown.find(text[match.start : match.end]))
    start = 0 if at + match.end - match.start <= SHOWN else max(0, at - SHOWN // 3)
    before, after = "..." if start else "", "..." if shown[start + SHOWN :] else ""
    return before + _printable(shown[start : start + SHOWN]) + after


def _printable(text: str) -> str:
    return " ".join("".join(letter if letter.isprintable() else " " for letter in text).split())
