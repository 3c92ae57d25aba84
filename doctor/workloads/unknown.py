"""A value that only running something could tell."""

from collections.abc import Iterable, Sequence
from typing import NoReturn

from doctor.errors import UsageError
from doctor.facts.source import Source


class Unknown(str):
    """A text that is known only at run time, as it was written. It may hold a secret."""

    problem: str  # completes "The command ...", and quotes no value
    candidates: tuple[str, ...]  # what it may be, where that is known
    parts: tuple[str, ...] = ()  # the known and unknown texts that it was joined from
    source: Source | None  # the line that its problem names

    def __new__(
        cls, written: str, problem: str, candidates: tuple[str, ...] = (), source: Source | None = None
    ) -> "Unknown":
        word = super().__new__(cls, written)
        word.problem, word.candidates, word.source = problem, candidates, source
        return word

    def explanation(self, needed_for: str = "") -> str:
        return f"The command {self.problem}." + (f" It is needed for {needed_for}." if needed_for else "")

    def refuse(self, needed_for: str = "") -> NoReturn:
        raise UsageError(self.explanation(needed_for), self.source)


class Unset(Unknown):
    """A variable that is not set. The shell would take it for empty, but its author expects a value."""


def parts_of(text: str) -> tuple[str, ...]:
    return text.parts if isinstance(text, Unknown) and text.parts else (text,)


def joined(texts: Sequence[str]) -> str:
    """Joins texts, and remembers which stretches of the result are known."""
    parts: list[str] = []
    for part in (part for text in texts for part in parts_of(text)):
        if parts and not isinstance(part, Unknown) and not isinstance(parts[-1], Unknown):
            parts[-1] += part
        elif part or isinstance(part, Unknown):
            parts.append(part)
    whole = derived("".join(parts), *parts)
    if isinstance(whole, Unknown):
        whole.parts = tuple(parts)
    return whole


def as_run(text: str) -> str | None:
    """Gives a text as the shell would have it, where all that is unknown in it is variables that are not set."""
    parts = [part for part in parts_of(text) if not isinstance(part, Unset)]
    return None if any(isinstance(part, Unknown) for part in parts) else "".join(parts)


def first_unknown(texts: Iterable[str | None]) -> Unknown | None:
    return next((text for text in texts if isinstance(text, Unknown)), None)


def derived(text: str, *sources: str | None) -> str:
    """Keeps a text unknown if it was made from one that is."""
    unknown = first_unknown(sources)
    return text if unknown is None else Unknown(text or unknown, unknown.problem, source=unknown.source)


def require_known(words: Iterable[str]) -> None:
    flag = ""
    for word in words:
        if isinstance(word, Unknown):
            word.refuse(word.partition("=")[0] if word.startswith("--") and "=" in word else flag)
        flag = word if word.startswith("-") and "=" not in word else ""
