"""How severe a row of a log is, and whether the program went on after it."""

import enum
import re
from collections.abc import Iterable

EXCEPTION = re.compile(
    r"(?<![\w.])(?:[a-z_][\w.]{0,80}\.)?(?:[A-Z]\w{0,60}Error|\w{0,60}Exception)(?:: |:?$|\((?=['\"\d]))"
)
# Words, JSON keys, logfmt, and the single letters of glog and of loggers like it.
LEVEL = re.compile(
    r"""(?P<error>\b(?:ERROR|CRITICAL|FATAL)\b | (?:"(?:level|severity)":\ ?"|\blevel=|\[)(?i:error|fatal)\b
          | \b[EF]\d{4}\ (?=\d\d:) | \[E[\d\ ] | (?<=\d\.\d{3}\ )E\ )
      | (?P<warning>\bWARN(?:ING)?\b | [Ww]arning: | (?:"(?:level|severity)":\ ?"|\blevel=|\[)[Ww]arn
          | \bW\d{4}\ | \[W[\d\ ] | (?<=\d\.\d{3}\ )W\ )
      | (?P<info>\b(?:INFO|DEBUG|TRACE)\b | (?:"(?:level|severity)":\ ?"|\blevel=|\[)(?i:info|debug)\b
          | \bI\d{4}\ (?=\d\d:) | (?<=\d\.\d{3}\ )[ID]\ )""",
    re.X,
)
_TOLERATED = re.compile(
    r"(could not|failed to|unable to) (import|load plugin)|fall(ing|s)? ?back|skipping|ignor(e|ed|ing)\b|retrying", re.I
)
_STAMPED = re.compile(r"\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d[^\]]{0,30}\] \w|\| 2\d\d \|")
_SHUTDOWN = re.compile(
    r"shut|stop|exit|terminat|kill|finish|clean|clos|abort|destr|cancel"
    r"|fail|error|exception|traceback|File \"|\b5\d\d [A-Z]",
    re.I,
)


class Level(enum.IntEnum):
    WARNING = 0  # or less: the program meant to go on
    PLAIN = 1
    ERROR = 2


def level_of(lead: str, line_start: str, is_severe: bool = False) -> Level:
    """Gives a message's level. `lead` ends with what was recognised, and `is_severe` says it has an error's form."""
    stated = [*LEVEL.finditer(lead)][-1:] or [*LEVEL.finditer(line_start)][:1]
    name = stated[0].lastgroup if stated else None
    raised = EXCEPTION.search(lead)
    if name == "error":
        return Level.ERROR
    if name == "warning" or _TOLERATED.search(lead, 0, raised.start() if raised else len(lead)):
        return Level.WARNING
    if name == "info":  # supervisors pass on a child's traceback at this level
        return Level.PLAIN if raised or is_severe else Level.WARNING
    return Level.ERROR if raised or is_severe else Level.PLAIN


def has_normal_record(rows: Iterable[str]) -> bool:
    """Says whether any of the rows is an ordinary record, of a program that is neither failing nor leaving."""
    return any(_is_ordinary(row) and not _SHUTDOWN.search(row) for row in rows)


def _is_ordinary(row: str) -> bool:
    stated = LEVEL.search(row)
    return stated.lastgroup == "info" if stated else bool(_STAMPED.search(row))
