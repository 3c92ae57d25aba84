"""Knows an error by its form, whatever it says: an exception, a native program's last words, or a record of one."""

import enum
import re
from dataclasses import dataclass, field
from itertools import takewhile

from doctor.diagnosis import tracebacks
from doctor.diagnosis.levels import EXCEPTION, LEVEL, Level, level_of
from doctor.diagnosis.messages import bare, without_prefix
from doctor.diagnosis.passages import CONTEXT, Passage
from doctor.diagnosis.tracebacks import FRAME, HEADING, Traceback

# Logs are searched for these, so each form below needs one of them in its row.
RAISED_PHRASES = (
    *("Error:", "Exception:", "AssertionError", "NotImplementedError", "panic", "terminate called", "terminating"),
    *("assert", "Check failed", "Abort was called", "double free", "corrupt", "invalid pointer", "smashing"),
)
STATED_PHRASES = (
    *("error", "exception", "fatal", "critical", "fail", "unable to", "cannot", "could not", "couldn't", "invalid"),
    *("denied", "not found", "No such file", "not permitted", "not supported", "Service Unavailable"),
    *("fault", "crashed", "died", "timeout", "timed out", "exit code", "exit status", ", status=", "GPU hang"),
)

_NATIVE_CRASH = re.compile(
    r"""LLVM\ ERROR: | terminate\ called | terminating\ (?:due\ to|with)\ uncaught | Fatal\ Python\ error:
      | (?:^|(?<=[\]:\d]\ ))panic:\ | ^fatal\ error:\ | \b[A-Z]+_ASSERT[(:] | \bAssertion\ .{1,300}\ failed
      | \bassert\(.{1,300}\)\ failed | \bCheck\ failed:\ | \bAbort\ was\ called | stack\ smashing\ detected
      | \b(?:free|malloc|munmap_chunk|realloc)\(\):\ | double\ free\ or\ corruption | ^corrupted\ (?:size|double)""",
    re.X,
)
_PANIC = re.compile(r"thread '[^']{0,80}' (?:\(\d+\) )?panicked at ")  # which may end that thread alone
_CALLED_AN_ERROR = re.compile(
    r"""^(?:\S{1,300}:\ +){0,4}(?:(?:[\w-]{1,20}\ )?(?i:error)|[Ff]atal)
        (?:\ (?:while|response|from)\ [^:]{1,80})?\ ?:\ +\S
      | \bhealth\w*\ HTTP/1\.[01]"\ 5\d\d""",
    re.X,
)
_COMPLAINT = re.compile(
    r"""^(?:\S{1,80}:\ +){0,3}(?:unable\ to|could\ ?n[o']t|cannot|error\ \w+ing)\ .{8}
      | \S:\ (?:permission\ denied|(?:command\ )?not\ found|no\ such\ file\ or\ directory|exec\ format\ error
               |operation\ not\ permitted)\W{0,2}$
      | (?<![\w'"/-])(?<!\b0\ )(?:failed|fault|crashed|died|timeout|timed\ out|is\ not\ supported)(?:[ .!]|:\ \D|$)
      | \bnot\ found\ in\ \$?PATH\b
      | \bHW\ Exception\b | \bGPU\ hang\b | \bcode=(?:exited|killed|dumped),\ status=(?!(?:0|2/INT|15|130|143)\b)\d
      | \bexit\ (?:code|status):?\ (?!0|130|143)\d""",
    re.X | re.I,
)
# A pasted report has its author's words around the log, and perhaps a count of failures that is zero.
_PROSE = re.compile(r"\b(?:I|[Ww]e|[Mm]y)\b|\?$|^[#*-]+ |: +0$")
_QUALIFIED = re.compile(r"(?<![\w.])(?:[a-z_]\w{0,60}\.){1,6}(?:errors|exc|exceptions)\.[A-Z]\w+: ")
# These pass on the failure of another process or layer.
_RELAY = re.compile(
    r"""^(?:[\w.]*\.)?(?:CalledProcessError|\w*ExceptionGroup|BrokenPipeError|ConnectionResetError|SystemExit|Empty
                        |Ray(?:Task|Actor)Error|ActorDiedError|ProcessRaisedException|BrokenProcessPool)\b
      | (?i:\bdied\b|exited\ (?:unexpectedly|with)|non-zero\ exit|(?:connection\ reset|closed)\ by\ peer
           |\b(?:see|check)\ [\w\ ]{0,30}(?:above|logs?|stack\ trace)\b|raised:$)""",
    re.X,
)
_OPENS_A_LIST = re.compile(r"(?::|validation errors? for \S+( [\w.]+)?|instance of '.*')$")
_MID_SENTENCE = re.compile(r"(?!\S+[:=])[a-z]\S* ")
_VALIDATION = re.compile(r"^[\w.]+\.(?=ValidationError)| ?\[type=.*")
_AFTER_LEVEL = re.compile(r"""[\]":,\s-]*(?:source=\S+ )?""")
_RECORD = re.compile(r"\d\d:\d\d:\d\d \[?[\w./-]+:\d+\]")


class ErrorForm(enum.IntEnum):
    """The form that an error takes. The greater says more of the cause."""

    ANSWER = 0  # a request failed with a server error
    RELAYED = 1  # or its message was cut off
    STATED = 2
    RAISED = 3


@dataclass(frozen=True)
class Error:
    form: ErrorForm
    words: str  # empty for a traceback that was cut short
    level: Level = Level.ERROR
    fatal: bool = False
    traceback: Traceback = field(default=Traceback(), compare=False)


def error_at(passage: Passage, row: int, line_start: str) -> Error | None:
    rows, text = passage.rows, without_prefix(passage.rows[row])
    if FRAME.search(text):
        return _cut_short(rows, row, line_start)
    return _native(rows, row) or _exception(rows, row, line_start) or _stated(rows, row, line_start)


def quoted(words: str) -> Error:
    """Makes an error of words that a message of failure gives as its reason."""
    if _RELAY.search(words):
        return Error(ErrorForm.RELAYED, words)
    return Error(ErrorForm.RAISED if _NATIVE_CRASH.match(words) or EXCEPTION.match(words) else ErrorForm.STATED, words)


def _cut_short(rows: list[str], row: int, line_start: str) -> Error | None:
    if 'File "' not in rows[row] or tracebacks.closing_row(rows, row):
        return None
    earlier = tracebacks.above(rows, row)
    traceback = Traceback([*earlier.rows, rows[row]], earlier.preamble)
    return Error(ErrorForm.RELAYED, "", level_of("", line_start, is_severe=True), traceback=traceback)


def _native(rows: list[str], row: int) -> Error | None:
    text = bare(rows[row])
    crash = _NATIVE_CRASH.search(text)
    found = crash or _PANIC.search(text)
    if not found or EXCEPTION.search(text, 0, found.start() + 1):
        return None
    level = level_of(text[: found.start()], rows[row], is_severe=True)
    words = _with_continuation(text, rows, row)
    return Error(ErrorForm.RAISED, words, level, fatal=bool(crash) and level > Level.WARNING)


def _exception(rows: list[str], row: int, line_start: str) -> Error | None:
    text = without_prefix(rows[row])
    closing, named = tracebacks.raised_at(rows, row), EXCEPTION.search(text)
    found = _QUALIFIED.search(text) or named
    words = closing or (bare(text[found.start() :]) if found else None)
    if not words:
        return None
    traceback = tracebacks.above(rows, row)
    lead = text[: named.end()] if named else text[: text.find(words[:20])]
    heading = "\n".join([traceback.preamble.rpartition("\n")[2], *traceback.rows[:1]])
    level = Level.WARNING if "Exception ignored" in heading else level_of(lead, line_start, is_severe=True)
    words = _VALIDATION.sub("", _with_continuation(words, rows, row))
    if " " not in words and (statement := traceback.last_statement()):
        words = f"{words.rstrip(':')}: {statement}"
    if _RELAY.search(words):
        return Error(ErrorForm.RELAYED, words, level, traceback=traceback)
    # The death of a thread on the side need not be the server's.
    return Error(
        ErrorForm.STATED if "Exception in thread" in heading else ErrorForm.RAISED, words, level, traceback=traceback
    )


def _stated(rows: list[str], row: int, line_start: str) -> Error | None:
    if _is_part_of_another(rows, row):
        return None
    text, mark = bare(rows[row]), LEVEL.search(line_start)
    if mark and mark.lastgroup == "error" and not line_start[: mark.start()].endswith(("LEVEL=", "level ")):
        level, text = Level.ERROR, _after_level(text)
    elif called := _CALLED_AN_ERROR.search(text):
        level = Level.ERROR if "HTTP/" in called[0] else level_of(text, line_start, is_severe=True)
    elif _COMPLAINT.search(text) and not _PROSE.search(text):
        level = level_of(text, line_start)
    else:
        return None
    if level == Level.WARNING or " " not in text:
        return None
    words = _with_continuation(text, rows, row)
    return Error(quoted(words).form, words, level)


def _after_level(text: str) -> str:
    mark = LEVEL.search(text, 0, 80)
    gap = _AFTER_LEVEL.match(text, mark.end()) if mark else None
    return text[gap.end() :] if gap else text


def _is_part_of_another(rows: list[str], row: int) -> bool:
    """Tells whether a row continues a record, as some loggers mark each row, or is only a traceback's title."""
    record, before = _RECORD.search(rows[row]), rows[max(0, row - CONTEXT) : row]
    continues = bool(record and record[0] in "".join(before)) or any(map(FRAME.search, before[-1:]))
    return continues or any(HEADING in each for each in rows[row : row + 3])


def _with_continuation(words: str, rows: list[str], row: int) -> str:
    """Adds the rows below, where the message only announces them or was wrapped."""
    for following in takewhile(_may_continue, rows[row + 1 : row + CONTEXT]):
        more = bare(following)
        is_wrapped = more == without_prefix(following) and _MID_SENTENCE.match(more)
        if not (_OPENS_A_LIST.search(words) or is_wrapped or following.lstrip().startswith("what():")):
            break
        words = f"{words} {more}".strip()
    return words


def _may_continue(row: str) -> bool:
    is_new_record = LEVEL.search(row) and not _RECORD.search(row)
    return not (is_new_record or HEADING in row or FRAME.search(row))
