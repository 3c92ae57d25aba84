"""What `${NAME#pattern}` and its kin make of a known text."""

import re
from fnmatch import fnmatchcase

LONGEST_SEARCHED = 300  # a search with wildcards tries every span


def matches(text: str, pattern: str) -> bool:
    bracketed = re.sub(r"\\(.)", lambda found: escaped(found[1]), pattern.replace("[^", "[!"))
    return fnmatchcase(text, bracketed)


def escaped(text: str) -> str:
    return re.sub(r"[*?[]", r"[\g<0>]", text)


def is_supported(pattern: str) -> bool:
    """Tells whether a pattern can be matched here. Extended patterns and classes of characters cannot."""
    return not re.search(r"[?*+@!]\(|\[:", pattern)


def trimmed(text: str, operator: str, pattern: str) -> str:
    lengths = range(len(text), -1, -1) if len(operator) == 2 else range(len(text) + 1)
    if operator[0] == "#":
        return next((text[length:] for length in lengths if matches(text[:length], pattern)), text)
    cuts = (len(text) - length for length in lengths)
    return next((text[:cut] for cut in cuts if matches(text[cut:], pattern)), text)


def replaced(text: str, operator: str, pattern: str, replacement: str) -> str:
    if operator in ("/#", "/%"):
        rest = trimmed(text, operator[1] * 2, pattern)
        if rest == text and not matches("", pattern):
            return text
        return replacement + rest if operator == "/#" else rest + replacement
    result, start = "", 0
    while start < len(text):
        end = next((end for end in range(len(text), start, -1) if matches(text[start:end], pattern)), None)
        if end and operator == "/":
            return result + replacement + text[end:]
        result, start = (result + replacement, end) if end else (result + text[start], start + 1)
    return result


def recased(text: str, operator: str) -> str:
    change = str.upper if operator[0] == "^" else str.lower
    return change(text) if len(operator) == 2 else change(text[:1]) + text[1:]


def span(size: int, offset: int, length: int | None) -> slice:
    if offset < -size:
        return slice(0, 0)
    start = offset if offset >= 0 else size + offset
    return slice(start, length if length is None or length < 0 else start + length)
