"""A `command` or an `entrypoint` as the words that the container is given."""

import re

from doctor.workloads.compose.values import Value

QUOTED = r"""\\(?P<escaped>.)|'(?P<single>[^']*)'|"(?P<double>(?:\\.|[^"\\])*)\""""
WORD = re.compile(rf"""\s*(?P<word>(?:{QUOTED}|`[^`]*`|\$\([^)]*\)|[^\s\\'"`;&|<>()])+)""", re.S)


def words_of(value: Value) -> tuple[str, ...]:
    if isinstance(value.value, str):
        return _split(value)
    for item in value.items():
        if not (item and item.is_text):
            item.refuse("may hold only text, so Compose refuses it. Put this value in quotes")
    return tuple(item.text() for item in value.items())


def _split(value: Value) -> tuple[str, ...]:
    """Splits as go-shellwords does. No shell is involved, and all that follows an operator such as && is lost."""
    text, words, position = value.text(), [], 0
    while found := WORD.match(text, position):
        position = found.end()
        if not (found["word"][0].isdigit() and text.startswith(">", position)):
            words.append(re.sub(QUOTED, _unquoted, found["word"], flags=re.S))
    if text[position:].lstrip()[:1] not in ("", *";&|<>"):
        value.refuse("has a quote that is never closed, a bare parenthesis, or a backslash at its end")
    return tuple(words)


def _unquoted(found: re.Match[str]) -> str:
    if found["double"] is not None:
        return re.sub(r"\\(.)", r"\1", found["double"], flags=re.S)
    return found["escaped"] or found["single"]
