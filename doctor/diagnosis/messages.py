"""Extracts the message from a row of a log: no prefixes, and wrapped rows put together again."""

import re
from dataclasses import dataclass

from doctor.diagnosis.passages import CONTEXT, ROW_LIMIT, Passage

TERMINAL_WIDTHS = (80, 100, 120, 132, 160, ROW_LIMIT)
SHORTEST_WRAPPED = 20

_TIME = r"\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"
_ELAPSED = r"\d+\.\d\d\.\d{3}\.\d{3}\ "
# Log collectors put these before every row, wrapped or not.
_TRANSPORT_PREFIX = re.compile(
    rf"""(?:
        \{{"log":\ ?"                                        # Docker's JSON file
      | [\w.-]{{1,80}}\ {{1,40}}\|\ ?                        # Compose
      | \[pod/[^\]]{{1,200}}\]\ ?                            # kubectl --prefix
      | \d{{4}}-\d\d-\d\dT{_TIME}\ std(?:out|err)\ [FP]\ ?   # containerd
      | \d{{4}}-\d\d-\d\dT{_TIME}\ (?!\ ?(?:INFO|WARN|ERROR|DEBUG)\b)
      | \w{{3}}\ [\ \d]\d\ {_TIME}\ \S{{1,80}}\ [^\s:]{{1,80}}:\ ?  # the journal
      | \([^()]{{1,80}}\ pid=\d+[^()]{{0,40}}\)\ ?           # vLLM's and Ray's workers
      | \[rank\ ?\d+\]:\ ?
      | >\                                                   # a quotation in a ticket
    )*""",
    re.X,
)
_LOGGER = re.compile(
    rf"""(?:
        (?:INFO|WARNING|ERROR|DEBUG|CRITICAL)\ \d\d-\d\d\ {_TIME}\ \[?[\w./-]{{1,80}}:\d+\]\ ?
      | {_ELAPSED}[EWID]\ +
      | time=\S{{1,40}}\ +
      | \[?\d{{4}}-\d\d-\d\d[T\ ]{_TIME}(?:\ [\w\ ]{{1,20}}\]|\])?\ *
      | \{{.{{0,200}}?"(?:message|msg|log|text|textPayload)":\ ?"
    )*""",
    re.X,
)
_JSON_END = re.compile(r'"\}?, ?"(?:target|stream|time|timestamp|level|severity|span)": ?.*|"\}+$')
_STARTS_AFRESH = re.compile(
    r"""\s*$ | \s\s | \s*(?:
        [\[{(│╭╰+|] | \d{4}-\d\d-\d\d | (?:INFO|WARN|WARNING|ERROR|DEBUG|FATAL|CRITICAL)\b | Traceback\ | File\ "
      | [\w.]{0,80}(?:Error|Exception|Warning):\  | /\S{1,300}:\d+:\ \w*Warning | [a-z]{2,20}_\w{1,60}:\ (?!undefined)
      | (?:\S{1,200}:\ )?(?:fatal\ )?error:\ (?=\S)
      | \d+\.\d\d\.\d{3}\.\d{3}\ [EWID]\  | time=\d | (?:[a-z_]\w{0,60}\.){1,8}[A-Z]\w{1,60}:\  | LLVM\ ERROR
      | Killed\b | Illegal\ instruction | Segmentation\ fault | Bus\ error | Aborted\b
    )""",
    re.X,
)


@dataclass(frozen=True)
class Message:
    """One way to read a row, with the rows that may be its beginning and its end."""

    text: str
    start: int  # where the row itself lies in `text`
    end: int


def without_prefix(row: str) -> str:
    return _TRANSPORT_PREFIX.sub("", row, count=1)


def bare(text: str) -> str:
    """Strips the time, the logger's name and the JSON around a message."""
    return _JSON_END.sub("", _LOGGER.sub("", without_prefix(text), count=1)).strip()


def readings(passage: Passage, row: int) -> list[Message]:
    """Lists the ways to read a row, likeliest first. Nothing says whether it was wrapped, or lost a space there."""
    rows = passage.rows
    first = last = row
    while first > max(0, row - CONTEXT) and _runs_on(rows[first - 1], rows[first]):
        first -= 1
    while last < min(len(rows) - 1, row + CONTEXT) and _runs_on(rows[last], rows[last + 1]):
        last += 1
    own = without_prefix(rows[row])
    alone = Message(own, 0, len(own))
    if first == last:
        return [alone]
    parts = [without_prefix(each) for each in rows[first : last + 1]]
    glued = _joined(parts, row - first, "")
    spaced = _joined([part.strip() for part in parts], row - first, " ")
    widths = {len(each) for each in rows[first:last]}
    cut_at_margin = len(widths) == 1 and (last - first > 1 or min(widths) in TERMINAL_WIDTHS)
    return [glued, spaced, alone] if cut_at_margin else [spaced, alone, glued]


def _runs_on(row: str, following: str) -> bool:
    if len(row) == ROW_LIMIT:
        return True
    if row.endswith(".") and len(row) not in TERMINAL_WIDTHS:  # a whole sentence, so its level is not the next row's
        return False
    return len(row) >= SHORTEST_WRAPPED and not _STARTS_AFRESH.match(without_prefix(following))


def _joined(parts: list[str], own: int, glue: str) -> Message:
    start = sum(len(part) + len(glue) for part in parts[:own])
    return Message(glue.join(parts), start, start + len(parts[own]))
