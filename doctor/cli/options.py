"""Turns the table of settings into typer's options."""

import inspect
from collections.abc import Callable, Iterable
from typing import Annotated, Any, TypeVar

import typer

from doctor.config.settings import OUTPUT_SETTINGS, Setting
from doctor.errors import UsageError

Command = TypeVar("Command", bound=Callable[..., Any])

# Paths are taken as text: whether one exists is for its reader to say, in the same words as for a Python caller.
Json = Annotated[bool, typer.Option("--json", help="The same as --format json.")]
ConfigFile = Annotated[str | None, typer.Option(metavar="FILE", help="By default, llmdoctor.toml or pyproject.toml.")]
NoConfig = Annotated[bool, typer.Option("--no-config", help="Read no config file.")]


def with_options(settings: Iterable[Setting]) -> Callable[[Command], Command]:
    """Gives a command an option for each setting, in place of its `**` parameter. One that is not given is None."""

    def decorate(command: Command) -> Command:
        own = [each for each in inspect.signature(command).parameters.values() if each.kind is not each.VAR_KEYWORD]
        own = [each.replace(kind=each.KEYWORD_ONLY) for each in own]
        parameters = [*map(_parameter, settings), *own]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return decorate


def _parameter(setting: Setting) -> inspect.Parameter:
    flags = setting.flags
    if setting.type is bool and setting not in OUTPUT_SETTINGS:  # so that a config file's can be turned off
        flags = [f"{flags[0]}/--no-{flags[0].removeprefix('--')}"]
    option = typer.Option(*flags, metavar=setting.metavar or None, help=setting.help, show_default=False)
    kind: Any = list[str] if setting.type is list or setting.once or setting.is_fleet else setting.type
    return inspect.Parameter(
        setting.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )


def single(setting: Setting, values: list[str] | None) -> str | None:
    """Gives the value of an option that may be given only once."""
    if values and len(set(values)) > 1:
        raise UsageError(f"{setting.flags[0]} is given {len(values)} times, and takes one. Check each by itself.")
    return values[0] if values else None
