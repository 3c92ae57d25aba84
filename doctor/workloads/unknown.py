"""A value that only running something could tell."""

from collections.abc import Iterable
from typing import NoReturn

from doctor.errors import UsageError


class Unknown(str):
    """It stands in a command as it was written, and matters only if it reaches a server. It may hold a secret."""

    problem: str  # completes "The shell line ...", and quotes no value
    candidates: tuple[str, ...]  # what it may be, where that is known

    def __new__(cls, written: str, problem: str, candidates: tuple[str, ...] = ()) -> "Unknown":
        word = super().__new__(cls, written)
        word.problem, word.candidates = problem, candidates
        return word

    def refuse(self, needed_for: str = "") -> NoReturn:
        raise UsageError(f"The shell line {self.problem}." + (f" It is needed for {needed_for}." if needed_for else ""))


def derived(text: str, *sources: str | None) -> str:
    """Keeps a text unknown if it was made from one that is."""
    unknown = next((source for source in sources if isinstance(source, Unknown)), None)
    return text if unknown is None else Unknown(text or unknown, unknown.problem)


def insist_on_known(words: Iterable[str]) -> None:
    flag = ""
    for word in words:
        if isinstance(word, Unknown):
            word.refuse(word.partition("=")[0] if word.startswith("--") and "=" in word else flag)
        flag = word if word.startswith("-") and "=" not in word else ""
