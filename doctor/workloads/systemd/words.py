"""How systemd splits a line into words, and puts variables into a command. See systemd.service(5)."""

import re
from collections.abc import Callable, Iterator

from doctor.errors import UsageError
from doctor.facts.source import Source
from doctor.workloads.limits import require_size

QUOTED = r"""'(?P<single>(?:\\.|[^'\\])*)'|"(?P<double>(?:\\.|[^"\\])*)"|(?P<bare>(?:\\.|\\$|[^\s'"\\])+)"""
WORD = re.compile(r"""\s*((?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|\\.|\\$|[^\s'"\\])+)""", re.S)
ESCAPE = re.compile(r"""\\(?:x(?!00)([0-9a-fA-F]{2})|(?!000)([0-3][0-7]{2})|([abfnrtvs\\"']))""")
LETTERS = dict(zip("abfnrtvs", "\a\b\f\n\r\t\v ", strict=True))


def split(text: str, at: Source) -> list[str]:
    return [_unquoted(word) for word in _written_words(text, at)]


def commands(text: str, at: Source) -> list[list[str]]:
    """Splits a line into commands, each of which ends at a semicolon that stands by itself."""
    found: list[list[str]] = [[]]
    for word in _written_words(text, at):
        if word == ";":
            found.append([])
        else:
            found[-1].append(";" if word == "\\;" else _unquoted(word))
    return [words for words in found if words]


def expanded(words: list[str], value_of: Callable[[str], str], at: Source) -> list[str]:
    """Fills in variables. `$NAME` counts only as a whole word, and is split. `${NAME}` counts anywhere, and is not."""
    result: list[str] = []
    for word in words:
        if re.match(r"\$(?![{$])", word):
            result += split(value_of(word[1:]), at)
        else:
            result.append(re.sub(r"\$\$|\$\{([^}:]+)\}", lambda found: value_of(found[1]) if found[1] else "$", word))
        require_size(result, f"The command at {at}", at)
    return result


def _written_words(text: str, at: Source) -> Iterator[str]:
    position = 0
    while found := WORD.match(text, position):
        position = found.end()
        yield found[1]
    if text[position:].strip():
        raise UsageError(f"{at}: a quote is never closed.", at)


def _unquoted(word: str) -> str:
    parts = (part["single"] or part["double"] or part["bare"] or "" for part in re.finditer(QUOTED, word, re.S))
    return "".join(ESCAPE.sub(_escaped, part) for part in parts)


def _escaped(found: re.Match[str]) -> str:
    if found[3]:
        return LETTERS.get(found[3], found[3])
    return chr(int(found[1], 16) if found[1] else int(found[2], 8))
