"""What the dry run needs from an engine's driver, a package that is loaded by its path."""

from __future__ import annotations

import importlib.util
import os
import sys
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

MODULE = "llmdoctor_startup"


@dataclass(frozen=True)
class Launch:
    """One command to start."""

    program: list[str]
    arguments: list[str] = field(default_factory=list)
    requests: list[tuple[str, dict[str, Any]]] = field(default_factory=list)  # for a server: routes and their bodies
    load: dict[str, Any] | None = None  # what to load, for an engine that is a library and has no command


class Driver(Protocol):
    """The names in a driver's `__init__.py`, which must import neither the engine nor torch at its top."""

    PACKAGE: str  # the engine's top-level package

    def variables(self, scratch: str) -> dict[str, str]:
        """Returns the variables that send the engine's caches to `scratch` and turn its statistics off."""

    def load(self) -> None:
        """Imports and patches the engine. It is called once, and every run is forked from the result."""

    def start(self, launch: Launch) -> None:
        """Runs the start-up, and reports to `journal` on the way. To return, or to raise `Started`, means it starts."""


def import_driver(folder: str) -> Driver:
    spec = importlib.util.spec_from_file_location(MODULE, os.path.join(folder, "__init__.py"))
    assert spec is not None and spec.loader is not None
    module = sys.modules[MODULE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return cast(Driver, module)
