"""Cuts a stream of any size into passages of short, plain rows."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

ROW_LIMIT = 1000  # longer lines are cut, which bounds the work of every regular expression
BLOCK = 256 * ROW_LIMIT
CONTEXT = 4  # rows on either side that a wrapped message may reach
BEHIND = 300  # rows that a traceback may reach back from its exception
AHEAD = 12  # rows in which to see what came of an error

_COLOUR = re.compile(r"\x1b\[[0-9;?]{0,30}[A-Za-z]")
_DOCKER_JSON_END = re.compile(r'(?:\\r)?\\n", ?"stream": ?"std[^\n]{0,80}')
# Undone as text, not parsed: pasted JSON is often nested, prefixed, wrapped or cut short.
_ESCAPE = re.compile(r'\\\\{0,6}(?:u([0-9a-fA-F]{4})|(x1b|[nrt"/]))')
_WINDOWS_FRAME = re.compile(r'File "[A-Za-z]:\\[^"\n]{1,400}"')  # whose backslashes are no escapes
_ESCAPED = {"n": "\r", "r": "\r", "t": " ", "x1b": "\x1b"}


@dataclass(frozen=True)
class Passage:
    rows: list[str]
    numbers: list[int]  # the line of the log that each row comes from
    fresh: range  # the other rows are context, and belong to the passages before and after


def passages(pieces: Iterable[str]) -> Iterator[Passage]:
    rows: list[str] = []
    numbers: list[int] = []
    line, start = 1, 0
    for block in _blocks(pieces):
        new_rows, new_numbers = _rows(_plain(block).removesuffix("\n"), line)
        line += block.count("\n")
        rows, numbers = rows + new_rows, numbers + new_numbers
        stop = max(start, len(rows) - AHEAD)
        yield Passage(rows, numbers, range(start, stop))
        kept = max(0, stop - BEHIND)
        rows, numbers, start = rows[kept:], numbers[kept:], stop - kept
    yield Passage(rows, numbers, range(start, len(rows)))


def _blocks(pieces: Iterable[str]) -> Iterator[str]:
    """Yields blocks of whole lines, unless one is longer than a block."""
    rest = ""
    for piece in pieces:
        for start in range(0, len(piece), BLOCK):
            rest += piece[start : start + BLOCK]
            if len(rest) >= BLOCK:
                cut = rest.rfind("\n") + 1 or len(rest)
                yield rest[:cut]
                rest = rest[cut:]
    if rest:
        yield rest


def _plain(block: str) -> str:
    """Removes colours and escapes. A carriage return then marks a break within one line of the log."""
    block = block.replace("\r\n", "\n")
    if "#033[" in block:  # as syslog and CloudWatch write control characters
        block = block.replace("#033[", "\x1b[").replace("#015", "")
    if "\\" in block:
        block = _WINDOWS_FRAME.sub(lambda frame: frame[0].replace("\\", "/"), block)
        block = _ESCAPE.sub(_unescaped, _DOCKER_JSON_END.sub("", block))
    return _COLOUR.sub("", block) if "\x1b" in block else block


def _unescaped(escape: re.Match[str]) -> str:
    if not escape[1]:
        return _ESCAPED.get(escape[2], escape[2])
    code = int(escape[1], 16)
    return "?" if 0xD800 <= code <= 0xDFFF else chr(code).replace("\n", "\r")


def _rows(text: str, first: int) -> tuple[list[str], list[int]]:
    lines = text.split("\n")
    if "\r" not in text and max(map(len, lines)) <= ROW_LIMIT:
        return lines, list(range(first, first + len(lines)))
    rows, numbers = [], []
    for number, line in enumerate(lines, first):
        for part in line.split("\r"):
            for start in range(0, len(part) or 1, ROW_LIMIT):
                rows.append(part[start : start + ROW_LIMIT])
                numbers.append(number)
    return rows, numbers
