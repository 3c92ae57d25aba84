"""The error for a wrong call, as opposed to a broken deploy."""

import difflib
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from doctor.facts.source import Source

EMPTY = "{} is empty. If it comes from a variable, that variable is not set."


class UsageError(ValueError):
    """The call or its configuration is wrong. The command line exits with 2."""

    def __init__(self, message: str, source: "Source | None" = None) -> None:
        super().__init__(message)
        self.source = source  # the line at fault, where a file has one


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Gives a sentence to append to a message, or nothing when no known word is close."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""
