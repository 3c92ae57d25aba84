"""Replaces names in other people's code. A name that is needed, and that a release lacks, means "cannot tell"."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.abc
import importlib.util
import inspect
import sys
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

    def observe(self, note: Callable[..., None]) -> None:
        """Calls `note` with each call's result and arguments. What it cannot read there is only a figure less."""

        def observed(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            result = real(*args, **kwargs)
            with contextlib.suppress(Exception):
                note(result, *args)
            return result

        self.wrap(observed)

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

    is_static = isinstance(inspect.getattr_static(owner, attribute, None), (staticmethod, classmethod))
    setattr(owner, attribute, staticmethod(wrapped) if is_static and isinstance(owner, type) else wrapped)


def import_if_present(module: str) -> Any:
    """Imports a module, or returns None if it does not exist. One that exists and fails still raises."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if f"{module}.".startswith(f"{error.name}."):
            return None
        raise


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[Any], None]]] = {}
        self._searching: set[str] = set()

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> Any:
        if fullname not in self.waiting or fullname in self._searching:
            return None
        self._searching.add(fullname)
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._searching.remove(fullname)
        if spec and spec.loader:
            wrap(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, real: Callable[[Any], None], module: Any) -> None:
        real(module)
        for patch in self.waiting.pop(module.__name__, []):
            patch(module)


_after_import = _AfterImport()


def when_imported(module: str, patch: Callable[[Any], None]) -> None:
    """Patches a module once the engine imports it. That keeps the engine's order of imports, and costs no time."""
    if module in sys.modules:
        patch(sys.modules[module])
        return
    if _after_import not in sys.meta_path:
        sys.meta_path.insert(0, _after_import)
    _after_import.waiting.setdefault(module, []).append(patch)
