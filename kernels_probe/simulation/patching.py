"""Finds and replaces names in other people's code. A name that a release lacks means "cannot tell"."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

from kernels_probe.simulation.journal import CannotTell

# For a driver to fill, by "namespace::name": what to run for compiled operators that register no shapes.
operator_stand_ins: dict[str, Callable[..., Any]] = {}


def nothing(*_: Any, **__: Any) -> None:
    """Stands in for a function whose work needs a GPU or another rank."""


def returning(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


class Name:
    """A "module:attribute.path", with one spelling for each place where a release has kept it."""

    def __init__(self, *spellings: str, optional: bool = False) -> None:
        """Takes the spellings. An optional name is one that some releases do without."""
        self.spellings = spellings
        self.optional = optional

    def get(self) -> Any:
        """Returns the object, or None for an optional name that this release lacks."""
        found = self._locate()
        return getattr(*found) if found else None

    def replace(self, stand_in: Any) -> None:
        if found := self._locate():
            setattr(*found, stand_in)

    def wrap(self, wrapper: Callable[..., Any]) -> None:
        """Replaces the function with `wrapper`, which gets the function as its first argument."""
        if found := self._locate():
            wrap(*found, wrapper)

    def _locate(self) -> tuple[Any, str] | None:
        for spelling in self.spellings:
            module, _, path = spelling.partition(":")
            *parents, attribute = path.split(".")
            owner = import_if_present(module)
            for parent in parents:
                owner = getattr(owner, parent, None)
            if owner is not None and hasattr(owner, attribute):
                return owner, attribute
        if self.optional:
            return None
        raise CannotTell(f"The dry run does not know this release, which has no {self.spellings[0]}.")


def wrap(owner: Any, attribute: str, wrapper: Callable[..., Any]) -> None:
    real = getattr(owner, attribute)

    @functools.wraps(real)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(real, *args, **kwargs)

    setattr(owner, attribute, wrapped)


def import_if_present(module: str) -> Any:
    """Imports a module, or returns None if it does not exist. One that exists and fails still raises."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if f"{module}.".startswith(f"{error.name}."):
            return None
        raise
