"""The options with which a program that starts another, such as sudo or docker, precedes that other."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from doctor.workloads.unknown import Unknown, derived


class Option(NamedTuple):
    name: str
    value: str
    words: tuple[str, ...]  # as typed


def leading_options(words: Sequence[str], takes_value: Callable[[str], bool]) -> tuple[list[Option], tuple[str, ...]]:
    """Splits off the options as getopt would. Unlike getopt, it needs no list of them all."""
    options, rest = [], tuple(words)
    while rest and rest[0].startswith("-") and rest[0] != "--":
        name, value = _split(rest[0], takes_value)
        length = 2 if value is None else 1
        words = rest[:length]
        whole = derived("".join(words[1:]) if value is None else value, *words)
        options.append(Option(name, words[1] if words[1:] and isinstance(words[1], Unknown) else whole, words))
        rest = rest[length:]
    return options, rest[1:] if rest[:1] == ("--",) else rest


def _split(word: str, takes_value: Callable[[str], bool]) -> tuple[str, str | None]:
    """Gives the option's name and value. A value of None is in the next word."""
    if word.startswith("--"):
        name, has_value, value = word.partition("=")
        return name, None if not has_value and takes_value(name) else value
    for end, letter in enumerate(word[1:], start=2):
        if letter != "=" and takes_value(f"-{letter}"):
            return f"-{letter}", word[end:].removeprefix("=") or None
        if letter == "=":
            break
    return word, ""
