"""Regular expressions that know the plain phrases they need, so that most text is ruled out without running them."""

import functools
import re
import string
from dataclasses import dataclass

# Spaces and digits are dropped, so a phrase is found however its line was wrapped and whatever figures it holds.
_KEPT = (string.ascii_letters + ":!").encode()
_DROPPED = bytes(code for code in range(256) if code not in _KEPT + b"\n")
_LOWER = bytes(range(256)).lower()
_WORDS_APART = bytes(code if chr(code) in string.ascii_lowercase else ord(" ") for code in _LOWER)

_GAP = "\0"
_ESCAPE_OR_CLASS = re.compile(r"\\[a-zA-Z]|(\\.)|\[(?:\\.|[^\]\\])*\]")
_INNERMOST_GROUP = re.compile(r"\([^()]*\)")
_NOT_LITERAL = re.compile(r".(?:[?*]|\{[\d,]+\})\??|[.+^$]")


def letters_of(text: str) -> bytes:
    """Keeps only letters, in lower case, and colons, exclamation marks and line ends."""
    return text.encode("ascii", "replace").translate(_LOWER, _DROPPED)


def vocabulary(text: str) -> bytes:
    """Gives each distinct word once. Lines are run together, which rejoins the words that a terminal broke."""
    return b" ".join(set(text.encode("ascii", "replace").translate(_WORDS_APART, b"\n").split()))


@dataclass(frozen=True)
class LogPattern:
    source: str
    phrase: bytes  # the longest squeezed text that every match holds
    words: tuple[bytes, ...]  # all that every match holds, longest first

    @functools.cached_property
    def regex(self) -> re.Pattern[str]:
        return re.compile(self.source, re.I)


@functools.cache
def log_pattern(source: str) -> LogPattern:
    plain = _ESCAPE_OR_CLASS.sub(lambda found: " " if found[1] else _GAP, source)
    while _INNERMOST_GROUP.search(plain):
        plain = _INNERMOST_GROUP.sub(_GAP, plain)
    if "|" in plain:
        raise ValueError(f"no phrase is common to the alternatives of {source!r}: list them apart")
    literals = _NOT_LITERAL.sub(_GAP, plain).split(_GAP)
    words = sorted(vocabulary(" ".join(literals)).split(), key=len, reverse=True)
    return LogPattern(source, max(map(letters_of, literals), key=len), tuple(words))
