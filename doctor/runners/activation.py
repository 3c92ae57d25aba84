"""Gives children the PATH of an activated environment, since engines run tools that pip put there, such as ninja."""

import os

from doctor.facts import Request
from doctor.target import Target

SIGNS_OF_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")


def activated(target: Target, request: Request, python: str) -> Target:
    """Puts the interpreter's folder first on PATH, unless it is there already.

    A launch command that names its program by a path, or that sets PATH, is left to run as it would without the doctor.
    """
    launch, folder = request.launch, os.path.dirname(python)
    has_own_path = launch and launch.program and os.path.dirname(launch.program[0]) and not request.python
    if not folder or request.image or has_own_path or (launch and "PATH" in launch.env):
        return target
    is_environment = any(os.path.exists(os.path.join(folder, os.pardir, sign)) for sign in SIGNS_OF_AN_ENVIRONMENT)
    path = target.env.get("PATH", os.defpath)
    if not is_environment or folder in path.split(os.pathsep):
        return target
    return target.with_variables({"PATH": os.pathsep.join(filter(None, (folder, path)))})
