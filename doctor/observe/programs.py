"""Which interpreter, and which native program, will serve."""

import os
import sys
from importlib.util import find_spec

from doctor.errors import UsageError
from doctor.facts import Request
from doctor.target import HOST_ROOT, Target


def choose_python(request: Request, module: str, script: str | None, target: Target) -> str:
    """Finds the interpreter that will import `module`. Symbolic links stay unresolved: a venv's interpreter is one."""
    if request.python:
        return _named_python(request.python, target)
    typed = request.launch.program[0] if request.launch and request.launch.program else ""
    if os.path.basename(typed).startswith("python"):
        if found := find_program(typed, request, target):
            return found
        raise UsageError(f"The launch command's interpreter, {typed}, was not found.")
    entry = typed if os.path.basename(typed) == script else script
    has_own = target.root == HOST_ROOT and find_spec(module) is not None
    if entry and (typed or not has_own) and (found := _interpreter_of(find_program(entry, request, target), target)):
        return found
    return sys.executable if has_own else _active_python(target)


def find_program(name: str, request: Request, target: Target, python: str | None = None) -> str | None:
    """An interpreter that was named has its own scripts, which come before those on PATH."""
    if os.path.dirname(name):
        name = os.path.join((request.launch and request.launch.folder) or "", target.expand_user(name))
    beside, path = [os.path.dirname(python)] if python else [], target.env.get("PATH", "")
    found = target.which(name, os.pathsep.join([*beside, path] if request.python else [path, *beside]))
    return os.path.abspath(found) if found else None


def _named_python(given: str, target: Target) -> str:
    path = target.expand_user(given)
    found = _python_in(path, target) if os.path.isdir(target.file(path)) else target.which(path)
    if not found:
        problem = "is not an interpreter that can be run" if os.path.exists(target.file(path)) else "does not exist"
        raise UsageError(f"--python: {given} {problem}.")
    return os.path.abspath(found)


def _active_python(target: Target) -> str:
    prefixes = filter(None, map(target.env.get, ("VIRTUAL_ENV", "CONDA_PREFIX")))
    active = next(filter(None, (_python_in(prefix, target) for prefix in prefixes)), None)
    return os.path.abspath(active or target.which("python3") or sys.executable)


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
