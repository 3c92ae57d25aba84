"""Settings, written in an engine's own flags."""

import os
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from doctor.facts import Request
from doctor.launch.flags import flag_table, parse, uses

UNSET = (None, "auto", False)


def own_flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def speaks_engine(request: Request) -> bool:
    """transformers is most often a library, with no flags but the doctor's."""
    return request.engine != "transformers" or request.launch is not None


def can_spell(request: Request, setting: str) -> bool:
    return not speaks_engine(request) or setting in flag_table(request.engine).modelled


def flag_for(request: Request, setting: str) -> str:
    flags = flag_table(request.engine)
    return flags.spellings(setting)[0] if speaks_engine(request) and setting in flags.modelled else own_flag(setting)


def spell(request: Request, settings: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in settings.items():
        values = flag_table(request.engine).values.get(name, {}) if speaks_engine(request) else {}
        if value is True:
            words.append(flag_for(request, name))
        elif value is not None and value is not False and can_spell(request, name):
            words += [flag_for(request, name), next((word for word in values if values[word] == value), str(value))]
    return words


def with_changes(request: Request, arguments: Sequence[str], changes: Mapping[str, Any]) -> list[str]:
    """A value of None takes its flag away."""
    replaced = {*changes, *(f"old_{name}" for name in changes)}
    kept = [
        word for use in uses(arguments, flag_table(request.engine)) if use.name not in replaced for word in use.words
    ]
    return [*kept, *spell(request, changes)]


def server_arguments(request: Request) -> list[str]:
    """The launch command's own, with whatever else the request sets. Without a command, they are built."""
    flags = flag_table(request.engine)
    arguments = list(request.launch.arguments) if request.launch else []
    stated = parse(arguments, {}, flags).values
    wanted = {name: getattr(request, name) for name in flags.modelled if name in Request.__struct_fields__}
    model = wanted.pop("model_id")
    changes = {
        name: value
        for name, value in wanted.items()
        if value not in UNSET and value != stated.get(name, stated.get(f"old_{name}"))
    }
    if request.launch is None:
        changes |= {name: value for name, value in request.options.items() if name in flags.modelled}
    if model and not stated.keys() & {"model_id", "repository", "config"}:
        arguments = [*_naming(request, model), *arguments]
    return with_changes(request, arguments, changes)


def _naming(request: Request, model: str) -> list[str]:
    flags, program = flag_table(request.engine), request.launch.program if request.launch else ()
    if flags.positional_model and "-m" not in program:
        return [model]
    return spell(
        request, {"repository" if "repository" in flags.modelled and not os.path.exists(model) else "model_id": model}
    )


def pasteable(request: Request) -> str:
    """The command that starts this deploy, or for transformers as a library, that checks it."""
    launch = request.launch
    if not speaks_engine(request):
        fields = {name: getattr(request, name) for name in Request.__struct_fields__}
        default = Request()
        changed = {name: value for name, value in fields.items() if value != getattr(default, name)}
        ignores = [word for entry in changed.pop("ignore", ()) for word in ("--ignore", entry)]
        return shlex.join(["llmdoctor", "check", *spell(request, changed), *ignores])
    if launch is None:
        return shlex.join([*flag_table(request.engine).command.split(), *server_arguments(request)])
    set_here = {} if launch.container else launch.env | ({"PATH": None} if launch.activate else {})
    variables = [f"{name}={shlex.quote(value)}" for name, value in set_here.items() if value is not None]
    move = [f"cd {shlex.quote(launch.folder)} &&"] if launch.folder else []
    move += [f". {shlex.quote(launch.activate)} &&"] if launch.activate else []
    return " ".join([*move, *variables, shlex.join([*launch.prefix, *server_arguments(request)])])
