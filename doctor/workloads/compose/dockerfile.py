"""What a Dockerfile says of the command that its image starts. Nothing is built."""

import contextlib
import json
import re
import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path

from doctor.workloads.compose.values import Value
from doctor.workloads.declared import content_of, text_of
from doctor.workloads.limits import require_length
from doctor.workloads.placeholders import placeholder

REFERENCE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?-([^}]*))?\})")


@dataclass
class Stage:
    base: str = ""
    entrypoint: tuple[str, ...] | None = None  # None leaves the base's
    command: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    folder: str = ""


def built_stage(build: Value) -> Stage:
    """Gives the stage that the service is built from. It is empty where the Dockerfile is out of sight."""
    context = build["context"] or build.holding(".")
    file = Path(context.path(), build["dockerfile"].text() or "Dockerfile")
    text = build["dockerfile_inline"].text() or text_of(content_of(file, "Its Dockerfile") or b"")
    stage, stages = Stage(), dict[str, Stage]()
    arguments: dict[str, str] = {}
    joined = re.sub(r"\\[ \t]*\n\s*", " ", re.sub(r"(?m)^[ \t]*#.*\n", "", text))
    for instruction, rest in re.findall(r"(?m)^[ \t]*([A-Za-z]+)[ \t]+(\S.*)", joined):
        if instruction.upper() == "ARG":
            arguments |= _settings(rest, arguments) | _given_arguments(build["args"])
        elif instruction.upper() == "FROM":
            words = [word for word in _filled(rest, arguments).split() if not word.startswith("--")] or [""]
            stage = stages[words[-1]] = replace(stages.get(words[0], Stage(words[0])))
        else:
            _apply(stage, instruction.upper(), rest.strip(), arguments)
    return stages.get(build["target"].text(), stage)


def _apply(stage: Stage, instruction: str, rest: str, arguments: dict[str, str]) -> None:
    if instruction == "ENTRYPOINT":
        stage.entrypoint = _command(rest)
    elif instruction == "CMD":
        stage.command = _command(rest)
    elif instruction == "WORKDIR":
        stage.folder = _filled(rest, arguments | stage.env)
    elif instruction == "ENV":
        stage.env = stage.env | _settings(re.sub(r"^(\w+)\s+(.*)", r'\1="\2"', rest), arguments | stage.env)


def _command(text: str) -> tuple[str, ...]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(words := json.loads(text), list):
            return tuple(map(str, words))
    return ("/bin/sh", "-c", text)


def _given_arguments(given: Value) -> dict[str, str]:
    if isinstance(given.value, list):
        return dict(each.text().split("=", 1) for each in given.items() if "=" in each.text())
    return {name: value.text() for name, value in given.entries().items() if value}


def _settings(text: str, known: dict[str, str]) -> dict[str, str]:
    try:
        settings = [word.partition("=") for word in shlex.split(text)]
    except ValueError:
        return {}
    return {name: _filled(value, known) for name, is_set, value in settings if is_set}


def _filled(text: str, known: dict[str, str]) -> str:
    def value(found: re.Match[str]) -> str:
        name = found[1] or found[2]
        unseen = placeholder(found[0], f"uses ${name}, which its Dockerfile does not set")
        return known.get(name, unseen if found[3] is None else found[3])

    filled = REFERENCE.sub(value, text)
    require_length([filled], "A value in a Dockerfile")
    return filled
