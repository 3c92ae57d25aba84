"""Observes the software that will serve: the interpreter's packages, and each engine among them."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from doctor.engines.engine import Engine
from doctor.engines.registry import engine_named, installed_engines
from doctor.facts import Request
from doctor.facts.stack import InstalledEngine, Stack
from doctor.software.installed.help_text import ask_program
from doctor.software.installed.libraries import observe_program
from doctor.software.installed.programs import choose_python, find_program, is_script
from doctor.software.installed.stack import Interests, allowed_variables, observe_stack
from doctor.target import Target


def observe_software(request: Request, target: Target) -> Stack:
    engine = engine_named(request.engine)
    installation = engine.installation
    if installation.module:
        stack = observe_python(choose_python(request, installation.module, installation.script, target), target)
    else:
        stack = Stack(env=allowed_variables(target.env, interests()))
    program = _program(engine, request, stack, target)
    if program is None or (installation.module and installation.module not in stack.modules):
        return stack
    # What a wrapper starts, and with which library path, shows only when it runs.
    if not installation.module and target.platform.os == "linux" and not is_script(program, target):
        libraries = observe_program(target.real_path(program), installation.back_ends, target, installation.own_folders)
        stack = replace(stack, libraries=libraries)
    # A program that lies in an image is read, and never run.
    asked = (
        ask_program(program, installation.version_pattern, {**target.env, **installation.asking_variables})
        if target.is_host
        else InstalledEngine(program=program)
    )
    return replace(stack, engines=stack.engines | {engine.name: engine.inspect_program(asked, target)})


def observe_python(python: str, target: Target) -> Stack:
    """Records every engine that is there, whichever was asked for, so that a replay may change it."""
    stack = observe_stack(python, interests(), target)
    return replace(stack, engines=dict(_inspected(installed_engines().values(), stack, target)))


def interests() -> Interests:
    engines = installed_engines().values()
    return Interests(
        modules=tuple(engine.installation.module for engine in engines if engine.installation.module),
        variables=tuple(variable.name for engine in engines for variable in engine.command_line.variables.values()),
        kernels={module: files for engine in engines for module, files in engine.installation.kernels.items()},
    )


def _inspected(
    engines: Iterable[Engine[Any, Any]], stack: Stack, target: Target
) -> Iterator[tuple[str, InstalledEngine]]:
    present = {module: each for each in engines if (module := each.installation.module) and module in stack.modules}
    borrowed = {module for engine in present.values() for module in engine.installation.borrows}
    for module, engine in present.items():
        package = target.file(stack.modules[module])
        if engine.installation.program or (module in borrowed and not engine.is_whole(package)):
            continue
        found = engine.inspect(package, stack.packages.get(engine.installation.distribution or engine.name, ""))
        yield engine.name, engine.with_environment(found, package, target.env)


def _program(engine: Engine[Any, Any], request: Request, stack: Stack, target: Target) -> str | None:
    name = engine.installation.program
    typed = request.launch.program[0] if request.launch and request.launch.program else ""
    if os.path.basename(typed).removesuffix(".exe") == name:
        name = typed
    return find_program(name, request, target, stack.python or request.python) if name else None
