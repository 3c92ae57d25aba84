"""Finds the engines. The built-in ones load as a third party's do, through an entry point."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from doctor.config.settings import SETTINGS
from doctor.engines.engine import Engine
from doctor.engines.validation import validate
from doctor.entry_points import points_in
from doctor.errors import UsageError
from doctor.facts import Request
from doctor.launch.command_line import CommandLine
from doctor.launch.spelling import CommandBuilder


class _Loaded(NamedTuple):
    engines: dict[str, Engine[Any, Any]]
    problems: dict[str, str]  # by the entry point's name


@functools.cache
def _load() -> _Loaded:
    loaded = _Loaded({}, {})
    for point in sorted(points_in("llmdoctor.engines"), key=lambda point: point.name):
        try:
            engine = point.load()()
            validate(engine)
            if loaded.engines.setdefault(engine.name, engine).__class__ is not engine.__class__:
                raise ValueError(f"another engine is called {engine.name}")
        except (Exception, SystemExit) as error:
            loaded.problems[point.name] = f"{type(error).__name__}: {error}"
    return loaded


def installed_engines() -> Mapping[str, Engine[Any, Any]]:
    return _load().engines


def broken_engines() -> Mapping[str, str]:
    """Says why each engine's package that could not be loaded could not."""
    return _load().problems


@contextlib.contextmanager
def naming_broken_engines() -> Iterator[None]:
    """Adds them to a complaint that no engine fits, since one of them may be the one that was meant."""
    try:
        yield
    except UsageError as error:
        raise UsageError("\n".join([str(error), *map(_not_loaded, broken_engines())])) from error


def _not_loaded(name: str) -> str:
    return f"The engine {name} could not be loaded: {broken_engines()[name]}"


def command_lines() -> dict[str, CommandLine[Any]]:
    return {name: engine.command_line for name, engine in installed_engines().items()}


def engine_named(name: str) -> Engine[Any, Any]:
    engines, problems = _load()
    if name in engines:
        return engines[name]
    if name in problems:
        raise UsageError(_not_loaded(name))
    aliases = {alias: engine.name for engine in engines.values() for alias in engine.aliases}
    with naming_broken_engines():
        if not engines:
            raise UsageError("No engines are installed. Reinstall llmdoctor.")
        return engines[SETTINGS["engine"]._replace(choices=tuple(engines), spellings=aliases).choose(name) or name]


def command_builder_for(request: Request) -> CommandBuilder:
    return CommandBuilder(request, engine_named(request.engine).command_line)
