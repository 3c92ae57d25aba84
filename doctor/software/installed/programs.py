"""Which interpreter, and which native program, will serve."""

import os
import re
import sys
from importlib.util import find_spec

from doctor.errors import UsageError
from doctor.facts import Request
from doctor.target import Target


def choose_python(request: Request, module: str, script: str | None, target: Target) -> str:
    """Finds the interpreter that will import `module`. Symbolic links stay unresolved: a venv's interpreter is one.

    It is empty for an image that has none.
    """
    if request.python:
        return _named_python(request.python, target)
    typed = request.launch.program[0] if request.launch and request.launch.program else ""
    if os.path.basename(typed).startswith("python"):
        if found := find_program(typed, request, target):
            return found
        raise UsageError(f"The launch command's interpreter, {typed}, was not found.")
    entry = typed if os.path.basename(typed) == script else script
    has_own = target.is_host and find_spec(module) is not None
    if entry and (typed or not has_own) and (found := _interpreter_of(find_program(entry, request, target), target)):
        return found
    return sys.executable if has_own else _active_python(target)


def find_program(name: str, request: Request, target: Target, python: str | None = None) -> str | None:
    """Finds a program. An interpreter that was named has its own scripts, which come before those on PATH."""
    if os.path.dirname(name):
        folder = request.launch and request.launch.folder if target.is_host else None
        name = os.path.join(folder or "", target.expand_user(name))
    beside = [os.path.dirname(each) for each in (python, *target.entrypoint[:1]) if each and "/" in each]
    path = target.env.get("PATH", "")
    found = target.which(name, os.pathsep.join([*beside, path] if request.python else [path, *beside]))
    return target.absolute(found) if found else None


def is_script(program: str, target: Target) -> bool:
    """Tells whether a program is a script that can start, such as a wrapper that sets variables for the real one."""
    try:
        with target.file(program).open("rb") as file:
            shebang = re.match(rb"#![ \t]*([^\0 \t\n]+)", file.readline(1024))
    except OSError:
        return False
    return shebang is not None and os.path.isfile(target.file(os.fsdecode(shebang[1])))


def _named_python(given: str, target: Target) -> str:
    path = target.expand_user(given)
    found = _python_in(path, target) if os.path.isdir(target.file(path)) else target.which(path)
    if not found:
        problem = "is not an interpreter that can be run" if os.path.exists(target.file(path)) else "does not exist"
        raise UsageError(f"--python: {given} {problem}.")
    return target.absolute(found)


def _active_python(target: Target) -> str:
    started = "".join(target.entrypoint[:1])
    if os.path.basename(started).startswith("python") and (its_own := target.which(started)):
        return target.absolute(its_own)
    prefixes = filter(None, map(target.env.get, ("VIRTUAL_ENV", "CONDA_PREFIX")))
    active = next(filter(None, (_python_in(prefix, target) for prefix in prefixes)), None)
    found = active or target.which("python3") or (sys.executable if target.is_host else target.which("python"))
    return target.absolute(found) if found else ""


def _python_in(prefix: str, target: Target) -> str | None:
    return target.which("python", os.pathsep.join(os.path.join(prefix, sub) for sub in ("bin", "Scripts", "")))


def _interpreter_of(script: str | None, target: Target) -> str | None:
    """Reads a script's first line. Where the path is long or has spaces, pip writes a shell's there instead."""
    if script is None or not os.access(target.file(script), os.R_OK):
        return None
    with target.file(script).open("rb") as file:
        words = os.fsdecode(file.readline(1024).replace(b"\0", b"")).removeprefix("#!").split()
    named = next((word for word in words[:3] if os.path.basename(word).startswith("python")), None)
    return target.which(named) if named else _python_in(os.path.dirname(target.real_path(script)), target)
