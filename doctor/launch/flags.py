"""An engine's flags, by its table in doctor/data/flags: each is modelled, harmless, or left unchecked."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from doctor.data import table
from doctor.facts import Fact

ENGINE_NAMES = ("transformers", "vllm", "tgi", "sglang", "llama.cpp")
MULTIPLIERS = (
    {"": 1} | {unit: 1000**n for n, unit in enumerate("kmg", 1)} | {u: 1024**n for n, u in enumerate("KMG", 1)}
)
TRUTH = dict.fromkeys(("true", "1", "on", "yes", "enabled"), True)
TRUTH |= dict.fromkeys(("false", "0", "off", "no", "disabled"), False)
FLAG = re.compile(r"--?[A-Za-z][^\s=]*(=.*)?", re.S)
UNVALUED = re.compile(r"--(enable|disable|no|skip)-")


class FlagTable(Fact, frozen=True, kw_only=True, forbid_unknown_fields=True):
    command: str  # how it is started, before its arguments
    programs: str  # a pattern for every way of starting it
    images: str = "(?!)"
    positional_model: bool = False
    abbreviates: bool = False  # argparse takes any unambiguous start of a flag
    plain: bool = False  # it takes neither --flag=value nor a value after a switch, but for those in `valued`
    valued: tuple[str, ...] = ()
    greedy: tuple[str, ...] = ()  # flags that are not modelled, and take every word that follows
    versioned_images: str = "(?!)"  # whose tags are the engine's versions
    modelled: dict[str, str]  # name: its kind, then its flags and environment variables
    values: dict[str, dict[str, str]] = {}  # by name, the engine's word: the doctor's
    closed: tuple[str, ...] = ()  # the names whose `values` are all that the engine takes
    harmless: str
    moves_memory: str = ""

    def kind(self, name: str) -> str:
        return self.modelled[name].split()[0]

    def spellings(self, name: str) -> list[str]:
        return [word for word in self.modelled[name].split()[1:] if word.startswith("-")]

    def variables(self, name: str) -> list[str]:
        return [word for word in self.modelled[name].split()[1:] if not word.startswith("-")]

    def name_of(self, flag: str) -> str | None:
        names = {spelling: name for name in self.modelled for spelling in self.spellings(name)}
        negated = names.get(flag.replace("--no-", "--", 1))
        if exact := names.get(flag) or (negated if negated and self.kind(negated) == "switch" else None):
            return exact
        longer = {name for spelling, name in names.items() if spelling.startswith(flag)}
        return longer.pop() if self.abbreviates and len(longer) == 1 and not _among(flag, self.harmless) else None


def flag_table(engine: str) -> FlagTable:
    return table(f"flags/{engine}", FlagTable)


def _among(flag: str, patterns: str) -> bool:
    bare = flag.lstrip("-")
    return any(fnmatchcase(name, pattern) for name in (bare, bare.removeprefix("no-")) for pattern in patterns.split())


class Use(NamedTuple):
    """One flag with its values, or with no flag, one positional word."""

    flag: str
    name: str | None
    values: list[str]
    words: Sequence[str]
    key: str = ""  # of a JSON flag that is set one key at a time


def uses(arguments: Sequence[str], flags: FlagTable) -> Iterator[Use]:
    position = 0
    while position < len(arguments):
        word, end = arguments[position], position + 1
        if not FLAG.fullmatch(word):
            yield Use("", None, [word], [word])
        else:
            flag, has_value, value = word.partition("=")
            flag, _, key = flag.partition(".")
            flag = flag.replace("_", "-") if flag.startswith("--") else flag
            name = flags.name_of(flag)
            kind = flags.kind(name) if name else "switch" if UNVALUED.match(flag) else "list"
            while not has_value and end < len(arguments) and _takes(kind, arguments[end], end - position - 1):
                end += 1
            values = [value] if has_value else list(arguments[position + 1 : end])
            yield Use(flag, name, values, arguments[position:end], key)
        position = end


def _takes(kind: str, word: str, taken: int) -> bool:
    if FLAG.fullmatch(word) or (taken and kind != "list"):
        return False
    return kind != "switch" or word.lower() in (*TRUTH, "auto")


@dataclass
class Parsed:
    values: dict[str, Any] = field(default_factory=dict)
    flags: list[str] = field(default_factory=list)
    unmodelled: list[str] = field(default_factory=list)
    unmodelled_memory: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)


def parse(arguments: Sequence[str], env: Mapping[str, str], flags: FlagTable) -> Parsed:
    """A flag wins over the environment, and a later flag over an earlier one."""
    parsed, given = Parsed(), list(uses(arguments, flags))
    inherited = [
        Use(variable, name, [env[variable]], ())
        for name in flags.modelled
        for variable in flags.variables(name)
        if env.get(variable) and not any(use.name == name for use in given)
    ]
    loose = [use.values[0] for use in given if not use.flag]
    for use in (*inherited, *(use for use in given if use.flag)):
        parsed.flags += [use.flag] if use.words else []
        if flags.plain and use.words and not _is_plain(use, flags):
            parsed.refused.append(f"it does not read {' '.join(use.words)} in that form")
        if use.name:
            _take(use, use.name, flags, parsed)
        elif _among(use.flag, flags.moves_memory):
            parsed.unmodelled_memory.append(use.flag)
        elif not _among(use.flag, flags.harmless):
            parsed.unmodelled.append(use.flag)
    if flags.positional_model:
        # A flag that is not modelled has no known number of values, and may have taken the model as its last.
        swallowed = [
            use.values[-1] for use in given if not use.name and len(use.values) > 1 and use.flag not in flags.greedy
        ]
        if loose or (swallowed and "model_id" not in parsed.values):
            parsed.values["model_id"] = loose.pop(0) if loose else swallowed[-1]
    parsed.refused += [f"{word!r} belongs to no flag" for word in loose]
    return parsed


def _is_plain(use: Use, flags: FlagTable) -> bool:
    is_bare_switch = use.name is not None and flags.kind(use.name) == "switch" and use.name not in flags.valued
    return "=" not in use.words[0] and not (is_bare_switch and use.values)


def _take(use: Use, name: str, flags: FlagTable, parsed: Parsed) -> None:
    kind, earlier = flags.kind(name), parsed.values.get(name)
    if kind == "switch":
        on = TRUTH.get(use.values[0].lower()) if use.values else True
        is_negated = use.flag.startswith("--no-") and use.flag not in flags.spellings(name)
        parsed.values[name] = None if on is None else on != is_negated
    elif not use.values:
        parsed.refused.append(f"{use.flag} needs a value")
    elif kind == "list":
        parsed.values[name] = [*(earlier or []), *use.values]
    elif use.key and kind == "json":
        parsed.values[name] = _nested(earlier or {}, use.key.replace("-", "_"), use.values[0])
    elif name in flags.closed and use.values[0] not in flags.values[name]:
        parsed.refused.append(f"{use.flag} takes {', '.join(flags.values[name])}, not {use.values[0]!r}")
    else:
        try:
            parsed.values[name] = READERS[kind][0](flags.values.get(name, {}).get(use.values[0], use.values[0]))
        except ValueError:
            parsed.refused.append(f"{use.flag} takes {READERS[kind][1]}, not {use.values[0]!r}")


def _nested(earlier: dict[str, Any], key: str, text: str) -> dict[str, Any]:
    first, _, rest = key.partition(".")
    if rest:
        inner = earlier.get(first)
        return earlier | {first: _nested(inner if isinstance(inner, dict) else {}, rest, text)}
    return earlier | {first: json.loads(text) if re.fullmatch(r"(0|[1-9]\d{0,15})(\.\d+)?", text) else text}


def scaled_count(text: str) -> int:
    """As vLLM reads them: 8k is 8,000 and 8K is 8,192."""
    found = re.fullmatch(r"(-?\d{1,15})()|(\d{1,9}(?:\.\d+)?)([kKmMgG])", text.strip().replace("_", ""))
    if not found:
        raise ValueError(text)
    return int(found[1] or float(found[3]) * MULTIPLIERS[found[4]])


def _between(text: str, low: float, high: float) -> float:
    if not low <= (value := float(text)) <= high:
        raise ValueError(text)
    return value


def _object(text: str) -> dict[str, Any]:
    if not isinstance(found := json.loads(text), dict):
        raise ValueError(text)
    return found


READERS: dict[str, tuple[Any, str]] = {
    "text": (str, "a word"),
    "count": (lambda text: int(_between(str(int(text)), 1, 2**31)), "a whole number above zero"),
    "gpus": (lambda text: int(_between(str(int(text)), 1, 4096)), "a number of GPUs"),
    "integer": (lambda text: int(_between(str(int(text)), -(2**31), 2**40)), "a whole number"),
    "scaled": (lambda text: int(_between(str(scaled_count(text)), -1, 2**40)), "a whole number, such as 4096 or 8k"),
    "number": (lambda text: _between(text, 0, 2**40), "a number"),
    "share": (lambda text: _between(text, math.ulp(0), 1), "a share above 0 and up to 1"),
    "json": (_object, "a JSON object"),
}
