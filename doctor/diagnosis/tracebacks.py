"""Python's tracebacks in a log: where one ends, and the frames that lead there."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from doctor.diagnosis.messages import bare, without_prefix
from doctor.diagnosis.passages import AHEAD, BEHIND

HEADING = "Traceback (most recent"
CHAINING = ("During handling of the above exception", "The above exception was the direct cause")
SOURCE_ROWS = 8  # the most that lie between a frame and the next, or the exception

# As Python, IPython and rich print them.
FRAME = re.compile(
    r"""File\ "(?P<path>[^"]{1,400})",\ line\ (?P<line>\d+),\ in\ (?P<function>[\w<>.]+)
      | (?:File|│)\ (?P<other_path>\S{1,400}\.py):(?P<other_line>\d+),?\ in\ (?P<other_function>[\w<>.]+)""",
    re.X,
)
_TYPE = re.compile(
    r"(?:[a-z_]\w{0,60}\.){0,8}(?:_?[A-Z][a-z]\w{1,60}|(?<=\.)\w{1,60}(?=: ))(?:\(\w{1,60}\))?(?:: |:?$)"
)
_WORKER_ID = re.compile(r"\bpid=\d+|\[rank ?\d+\]")
_INSTALLED = re.compile(r".*(?:site|dist)-packages/")
_STANDARD = re.compile(r".*/[Ll]ib/(?:python[\d.]+/)?(?!.*-packages/)|(?=<)")
_PROGRAM = re.compile(r"(?:^|/)(?:__main__|main|cli|\w*server)\.py$")


@dataclass(frozen=True)
class Frame:
    path: str
    line: str
    function: str

    @property
    def package(self) -> str | None:
        installed = _INSTALLED.match(self.path)
        return re.split(r"[/.]", self.path[installed.end() :])[0] if installed else None

    @property
    def is_standard(self) -> bool:
        return bool(_STANDARD.match(self.path))

    def __str__(self) -> str:
        root = _INSTALLED.match(self.path) or _STANDARD.match(self.path)
        return f"{self.path[root.end() if root else 0 :]}:{self.line} in {self.function}"


@dataclass(frozen=True)
class Traceback:
    """A traceback, kept as rows and not frames: a log may hold thousands, of which few are ever looked into."""

    rows: Sequence[str] = ()  # from its heading, if the log has that, to just above the exception
    preamble: str = ""  # the rows above its heading

    @property
    def is_chained(self) -> bool:
        """Says that it was raised while the traceback before it was handled."""
        return any(words in self.preamble for words in CHAINING)

    @property
    def ended_the_program(self) -> bool:
        """Says that nothing caught it: its outermost frame is a program's entry point."""
        outermost = next(filter(None, map(FRAME.search, self.rows)), None)
        return bool(outermost and outermost["function"] in ("<module>", "main", "_run_module_as_main"))

    def frames(self) -> list[Frame]:
        """Lists them from the outermost."""
        rows = [without_prefix(row) for row in self.rows]  # which may be wrapped, at a space or anywhere
        found = max((list(FRAME.finditer(glue.join(rows))) for glue in (" ", "")), key=len)
        return [Frame(*filter(None, each.groups())) for each in found]

    def last_statement(self) -> str:
        statements = [bare(after) for row, after in pairwise(self.rows) if FRAME.search(row)]
        return statements[-1] if statements and not FRAME.search(self.rows[-1]) else ""


def above(rows: list[str], row: int) -> Traceback:
    """Gives the traceback that leads to `row`, without the rows of other workers."""
    worker = _WORKER_ID.search(rows[row])
    own = rows[max(0, row - BEHIND) : row]
    if worker:
        own = [each for each in own if worker[0] in each]
    start, since_frame = len(own), 0
    for place in reversed(range(len(own))):
        if HEADING in own[place]:
            return Traceback(own[place:], "\n".join(own[max(0, place - 3) : place]))
        since_frame += 1
        if " in " in own[place] and FRAME.search(own[place]):
            start, since_frame = place, 0
        elif since_frame > SOURCE_ROWS * (4 if own[place].startswith(("│", "╰", " ", "-")) else 1):
            break  # rich and IPython show much more of the source
    return Traceback(own[start:])


def raised_at(rows: list[str], row: int) -> str | None:
    """Gives the exception on a row that closes a traceback, whatever its class is called."""
    for earlier in reversed(rows[max(0, row - SOURCE_ROWS) : row]):
        if 'File "' in earlier and FRAME.search(earlier):
            return _exception(rows[row], earlier)
        if _TYPE.match(bare(earlier)):
            break
    return None


def closing_row(rows: list[str], frame: int) -> int | None:
    """Gives the row of the exception or of the next frame after a frame. There is none if the log was cut there."""
    for row in range(frame + 1, min(len(rows), frame + AHEAD)):
        if FRAME.search(rows[row]) or _exception(rows[row], rows[frame]):
            return row
    return None


def is_importing(frames: list[Frame]) -> bool:
    """Tells whether a module was being imported. A program's own top level does not count."""
    callers = [None, *frames]
    return any(
        frame.function == "<module>"
        and not _PROGRAM.search(frame.path)
        and ("runpy" not in caller.path if caller else bool(frame.package))
        for caller, frame in zip(callers, frames, strict=False)
    )


def _exception(row: str, frame: str) -> str | None:
    # A prefix of no known kind is as wide on this row as on the frame's.
    margin = max(0, frame.find('File "') - 2)
    return next((text for text in (bare(row), row[margin:]) if _TYPE.match(text)), None)
