"""Compose's interpolation, and its files of variables.

They follow `template` and `dotenv` in compose-go. python-dotenv knows neither `$NAME` nor `${NAME:?}`.
"""

import re
from collections import ChainMap
from collections.abc import Mapping

from doctor.errors import UsageError
from doctor.facts.source import Source
from doctor.workloads.declared import Variable
from doctor.workloads.limits import MAX_LEVELS, require_length
from doctor.workloads.placeholders import is_known, placeholder

Variables = Mapping[str, Variable]

REFERENCE = re.compile(r"\$(?:(?P<dollar>\$)|(?P<name>[A-Za-z_]\w*)|\{)", re.ASCII)
IN_BRACES = re.compile(r"([A-Za-z_]\w*)(?:(:?[-+?])(.*))?", re.ASCII | re.S)
BRACE = re.compile(r"[{}]")
BLANK = re.compile(r"(?:\s+|#.*)*")
SETTING = re.compile(
    r"""(?:export[ \t]+)?(?P<name>[\w.\[\]-]+)[ \t]*
    (?:$|[=:][ \t]*(?:
        "(?P<double>(?:\\[\s\S]|[^"\\])*)" | '(?P<single>(?:\\[\s\S]|[^'\\])*)' | (?P<bare>(?![ \t"']).*)))""",
    re.X | re.M,
)
MAX_CHARACTERS = 4_000_000  # in one file, once its variables are filled in
ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "$": "$$", '"': '"', "\\": "\\"}


class Interpolator:
    """Interpolates the values of one file, and keeps them all within a limit."""

    def __init__(self, variables: Variables) -> None:
        self._variables, self._characters = variables, 0

    def __call__(self, text: str, at: Source) -> str:
        filled = _interpolated(text, self._variables, at)
        self._characters += len(filled)
        if self._characters > MAX_CHARACTERS:
            raise UsageError(f"{at}: its variables make it too large: the limit is {MAX_CHARACTERS:,} characters.", at)
        return filled


def _interpolated(text: str, variables: Variables, at: Source, level: int = 0) -> str:
    """Fills in the variables. One that is not set, and has no default, leaves a placeholder."""
    if level > MAX_LEVELS:
        raise UsageError(f"{at}: defaults are nested too deeply: the limit is {MAX_LEVELS}.", at)
    filled, position = "", 0
    while found := REFERENCE.search(text, position):
        filled += text[position : found.start()]
        position = found.end()
        if found["dollar"]:
            filled += "$"
        elif found["name"]:
            filled += _value(found["name"], variables, at, level)
        else:
            position = _closing_brace(text, position, at) + 1
            filled += _value(text[found.end() : position - 1], variables, at, level)
        require_length([filled], f"The value at {at}", at)
    return filled + text[position:]


def _closing_brace(text: str, start: int, at: Source) -> int:
    depth = 1
    for brace in BRACE.finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    raise UsageError(f"{at}: a ${{ is never closed. Write $$ for a dollar sign that Compose should leave alone.", at)


def _value(reference: str, variables: Variables, at: Source, level: int) -> str:
    if not (parts := IN_BRACES.fullmatch(reference)):
        raise UsageError(
            f"{at}: Compose has no such form of ${{...}}. Write $$ to leave it to the container's shell.", at
        )
    name, operator, operand = parts[1], parts[2] or "", parts[3]
    value = variables[name].value if name in variables else None
    if value and not is_known(value):
        return value
    is_set = bool(value) if operator.startswith(":") else value is not None
    if operator.endswith("+"):
        return _interpolated(operand, variables, at, level + 1) if is_set else ""
    if is_set:
        return value or ""
    if operator.endswith("-"):
        return _interpolated(operand, variables, at, level + 1)
    state = "is not set" if value is None else "is empty"
    return placeholder(f"${{{name}}}", f"uses ${name}, which {state} and has no default ({at})", at)


def read_env_file(text: str, name: str, outer: Variables) -> dict[str, Variable]:
    """Reads a file of variables. Where a value refers to a variable, `outer` comes before the file's own lines."""
    variables: dict[str, Variable] = {}
    fill = Interpolator(ChainMap(dict(outer), variables))
    position, line = 0, 1
    while (blank := BLANK.match(text, position)) and blank.end() < len(text):
        line += blank[0].count("\n")
        at = Source(name, line)
        if not (setting := SETTING.match(text, blank.end())):
            raise UsageError(f"{at}: this is not NAME=VALUE, or its quote is never closed.", at)
        if (value := _written_value(setting, fill, at)) is not None:
            variables[setting["name"]] = Variable(value, at)
        elif setting["name"] in outer:
            variables[setting["name"]] = outer[setting["name"]]
        position, line = setting.end(), line + setting[0].count("\n")
    return variables


def _written_value(setting: re.Match[str], fill: Interpolator, at: Source) -> str | None:
    if setting["single"] is not None:
        return setting["single"].replace("\\'", "'")
    if setting["double"] is not None:
        unescaped = re.sub(r"\\(.)", lambda found: ESCAPES.get(found[1], found[0]), setting["double"])
        return fill(unescaped, at)
    return setting["bare"] and fill(setting["bare"].partition(" #")[0].rstrip(), at)


def read_raw_env_file(text: str, name: str) -> dict[str, Variable]:
    """Reads `format: raw`, in which quotes and dollar signs mean nothing."""
    settings = ((number, re.match(r"\s*([^#=\s]+)=(.*)", line)) for number, line in enumerate(text.split("\n"), 1))
    return {found[1]: Variable(found[2], Source(name, number)) for number, found in settings if found}
