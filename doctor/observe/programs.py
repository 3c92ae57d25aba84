"""Which interpreter, and which native program, will serve."""

import os
import shutil
import sys
from collections.abc import Mapping
from importlib.util import find_spec

from doctor.errors import UsageError
from doctor.facts import Request


def choose_python(request: Request, module: str, script: str | None, env: Mapping[str, str]) -> str:
    """Symbolic links stay unresolved: a venv's interpreter is one."""
    if given := request.python:
        path = os.path.expanduser(given)
        found = _python_in(path) if os.path.isdir(path) else shutil.which(path, path=env.get("PATH"))
        if not found:
            problem = "is not an interpreter that can be run" if os.path.exists(path) else "does not exist"
            raise UsageError(f"--python: {given} {problem}.")
        return os.path.abspath(found)
    typed = request.launch.program[0] if request.launch and request.launch.program else ""
    if os.path.basename(typed).startswith("python"):
        if found := find_program(typed, request, env):
            return found
        raise UsageError(f"The launch command's interpreter, {typed}, was not found.")
    entry = typed if os.path.basename(typed) == script else script
    has_own = find_spec(module) is not None
    if entry and (typed or not has_own) and (found := _interpreter_of(find_program(entry, request, env), env)):
        return found
    if has_own:
        return sys.executable
    active = (_python_in(env[name]) for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if env.get(name))
    return os.path.abspath(next(filter(None, active), shutil.which("python3", path=env.get("PATH")) or sys.executable))


def find_program(name: str, request: Request, env: Mapping[str, str], python: str | None = None) -> str | None:
    """An interpreter that was named has its own scripts, which come before those on PATH."""
    if os.path.dirname(name):
        name = os.path.join((request.launch and request.launch.folder) or "", os.path.expanduser(name))
    beside = [os.path.dirname(python)] if python else []
    folders = [*beside, env.get("PATH", "")] if request.python else [env.get("PATH", ""), *beside]
    found = shutil.which(name, path=os.pathsep.join(folders))
    return os.path.abspath(found) if found else None


def _python_in(prefix: str) -> str | None:
    return shutil.which("python", path=os.pathsep.join(os.path.join(prefix, sub) for sub in ("bin", "Scripts", "")))


def _interpreter_of(script: str | None, env: Mapping[str, str]) -> str | None:
    """From its first line. Where the path is long or has spaces, pip writes a shell's there instead."""
    if script is None or not os.access(script, os.R_OK):
        return None
    with open(script, "rb") as file:
        words = os.fsdecode(file.readline(1024).replace(b"\0", b"")).removeprefix("#!").split()
    named = next((word for word in words[:3] if os.path.basename(word).startswith("python")), None)
    return shutil.which(named, path=env.get("PATH")) if named else _python_in(os.path.dirname(os.path.realpath(script)))
