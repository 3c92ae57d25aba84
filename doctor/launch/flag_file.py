"""A YAML file of further flags, as some engines take with --config."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from doctor.errors import UsageError
from doctor.launch.command_line import CommandLine
from doctor.workloads.limits import require_size


class FlagFile(NamedTuple):
    words: Sequence[str] = ()
    false_flags: Sequence[str] = ()  # they have no word, since engines and releases differ in what false means


def flags_in_file(path: Path, line: CommandLine[Any], text: str | None = None) -> FlagFile:
    """Gives a word for each flag. An empty model is kept, since it is what a template makes of an unset variable."""
    from doctor.yaml_files import parse_yaml, read_yaml

    name = f"The command's --config {path}"
    content, *others = (read_yaml(path, name) if text is None else parse_yaml(text.encode(), name)) or [None]
    if others or not isinstance(content or {}, dict):
        raise UsageError(f"{name} must hold `flag: value` lines, in one document.")
    words = []
    for key, value in (content or {}).items():
        try:
            words += _as_words(f"--{key}", "" if value is None and line.name_of(f"--{key}") == "model_id" else value)
        except TypeError:
            raise UsageError(f"{name} has a key that JSON cannot hold, under {key}. Put it in quotes.") from None
    require_size(words, name)
    return FlagFile(words, [f"--{key}" for key, value in (content or {}).items() if value is False])


def _as_words(flag: str, value: object) -> list[str]:
    if value is None or value is False:
        return []
    if value is True:
        return [f"{flag}=true"]
    items = value if isinstance(value, list) else [value]
    return [f"{flag}={json.dumps(item, default=str) if isinstance(item, dict) else item}" for item in items]
