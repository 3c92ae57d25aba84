"""What a variable may hold, beside plain text."""

import re
from collections.abc import Iterable, Mapping
from itertools import takewhile

from doctor.workloads.unknown import Unknown, first_unknown, joined, parts_of

STAND_IN = re.compile(r"(__unknown_\d+__)")


class Array(str):
    """A shell array. As text it is its element 0, as in bash."""

    elements: Mapping[str, str]
    is_associative: bool

    def __new__(cls, elements: Mapping[str, str], is_associative: bool = False) -> "Array":
        array = super().__new__(cls, elements.get("0", ""))
        array.is_associative = is_associative
        array.elements = elements if is_associative else dict(sorted(elements.items(), key=lambda each: int(each[0])))
        return array

    @classmethod
    def of(cls, words: Iterable[str]) -> "Array":
        return cls({str(index): word for index, word in enumerate(words)})


def elements_of(value: str | None) -> Mapping[str, str]:
    if isinstance(value, Array):
        return value.elements
    return {} if value is None else {"0": value}


def either(one: str | None, other: str | None, problem: str) -> str | None:
    """Gives what is known of a value that is one of two. A command that is built up in branches keeps its start."""
    if one is other or (type(one) is type(other) and elements_of(one) == elements_of(other)):
        return one
    rest = Unknown("$?", problem)
    if isinstance(one, Array) and isinstance(other, Array) and not one.is_associative:
        alike = _alike(one.elements.values(), other.elements.values())
        return Array.of([*(word for word in alike if word != rest), rest])
    if one is None or other is None:
        return rest
    words = " ".join(_alike(_known_words(one), _known_words(other))).rstrip()
    if words:
        return joined([words + " ", rest])
    unknown = first_unknown((one, other))
    # Its text could pass for one harmless flag, and hide the flags that only the other value has.
    return Unknown("$?" if unknown.startswith("-") else unknown, unknown.problem) if unknown else rest


def _known_words(text: str) -> list[str]:
    """Gives the whole words that stand before its first unknown part."""
    start = parts_of(text)[0]
    if isinstance(start, Unknown):
        return []
    return start.split(" ")[: -1 if isinstance(text, Unknown) else None]


def _alike(one: Iterable[str], other: Iterable[str]) -> list[str]:
    return [word for word, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def with_stand_ins(script: str, taken: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    """Makes a script with unknown parts readable: each becomes a name, which expands to that part even in quotes."""
    text = ""
    stand_ins: dict[str, str] = {}
    for part in parts_of(script):
        if isinstance(part, Unknown):
            name = f"__unknown_{len(taken) + len(stand_ins)}__"
            stand_ins[name] = part
            text += name
        else:
            text += part
    return text, stand_ins
