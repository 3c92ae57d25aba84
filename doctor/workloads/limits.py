"""How large a command may be, as it is typed and once its variables are expanded."""

from collections.abc import Sequence

from doctor.errors import UsageError
from doctor.facts.source import Source

MAX_CHARACTERS = 128 * 1024  # what Linux allows one argument
MAX_WORDS = 2000
MAX_LEVELS = 64  # of a JSON value
MAX_COMPANIONS = 1000  # adapters and the like, each of which is looked up


def require_size(words: Sequence[str], name: str, at: Source | None = None) -> None:
    if len(words) > MAX_WORDS:
        raise UsageError(f"{name} has too many words: the limit is {MAX_WORDS:,}.", at)
    require_length(words, name, at)


def require_length(parts: Sequence[str], name: str, at: Source | None = None) -> None:
    if sum(map(len, parts)) > MAX_CHARACTERS:
        raise UsageError(f"{name} is too long: the limit is {MAX_CHARACTERS:,} characters.", at)
