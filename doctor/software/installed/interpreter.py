"""Asks an interpreter where it would find its packages."""

from collections.abc import Iterable

import msgspec

from doctor.errors import UsageError
from doctor.facts import Fact
from doctor.process import Child
from doctor.target import Target

START_SECONDS = 60.0


class Interpreter(Fact, frozen=True):
    executable: str
    path: list[str]
    extension_suffixes: list[str]
    version: str = ""
    has_headers: bool = True
    modules: dict[str, str] = {}  # of those that were asked for: its folder or file


def ask_interpreter(python: str, modules: Iterable[str], target: Target) -> Interpreter:
    try:
        child = Child.in_target(python, {"job": "interpreter", "modules": list(modules)}, target.env)
    except OSError as error:
        raise UsageError(f"--python: {python} cannot be run: {error.strerror}.") from error
    with child:
        for event in child.events(START_SECONDS):
            if event["event"] == "interpreter":
                return msgspec.convert(event, Interpreter)
    said = f" It said: {child.log[-1]}" if child.log else ""
    raise UsageError(f"--python: {python} did not answer as Python 3.9 or newer would.{said}")
