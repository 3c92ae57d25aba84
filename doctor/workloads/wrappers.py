"""Programs such as env, sudo and `uv run`, which only start the command that follows them."""

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import replace

from doctor.errors import UsageError
from doctor.workloads.options import Option, leading_options
from doctor.workloads.unknown import Unknown
from doctor.workloads.workload import Workload

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.S)
# Each wrapper, and those of its options that take a value.
WRAPPERS = {
    "command": "",
    "dumb-init": "-r --rewrite",
    "env": "-u --unset -C --chdir -S --split-string",
    "exec": "-a",
    "nohup": "",
    "sudo": "-u --user -g --group -D --chdir -p --prompt -C --close-from -T --command-timeout -R --chroot",
    "time": "-f --format -o --output",
    "tini": "-p -e",
    "uv run": (
        "-p --python -w --with --with-editable --with-requirements --project --directory --package --extra --no-extra"
        " --group --no-group --only-group --env-file --index --default-index -i --index-url --extra-index-url -f"
        " --find-links --index-strategy --prerelease --link-mode --cache-dir --config-file --color"
    ),
}
FOLDER_OPTIONS = (("env", "-C"), ("env", "--chdir"), ("sudo", "-D"), ("sudo", "--chdir"), ("uv run", "--directory"))
UNREAD_ENV_OPTIONS = ("-", "-i", "--ignore-environment", "-S", "--split-string")
# They give the command packages or variables that are in no environment on disk.
UNSEEN_UV_OPTIONS = ("-w", "--with", "--with-editable", "--with-requirements", "--env-file", "--isolated")


def unwrapped(workload: Workload, inherited: Mapping[str, str]) -> Workload:
    """Takes the wrappers and assignments off the front of the command, and keeps what they do."""
    while command := workload.command:
        if assigned := ASSIGNMENT.fullmatch(command[0]):
            value = command[0] if isinstance(command[0], Unknown) else assigned[2]
            workload = replace(workload, command=command[1:]).with_variables({assigned[1]: value})
        elif wrapper := _wrapper_of(command):
            workload = _without(wrapper, workload, inherited)
        elif command[0] == "--":
            workload = replace(workload, command=command[1:])
        else:
            break
    return workload


def _wrapper_of(command: tuple[str, ...]) -> str | None:
    program = os.path.basename(command[0])
    return next((name for name in (program, " ".join([program, *command[1:2]])) if name in WRAPPERS), None)


def _without(wrapper: str, workload: Workload, inherited: Mapping[str, str]) -> Workload:
    valued = WRAPPERS[wrapper].split()
    options, command = leading_options(workload.command[len(wrapper.split()) :], valued.__contains__)
    workload = replace(workload, command=command)
    for option in options:
        if (wrapper, option.name) in FOLDER_OPTIONS:
            workload = workload.in_folder(option.value)
    if wrapper == "env":
        return _after_env(workload, options)
    return _after_uv(workload, options, inherited) if wrapper == "uv run" else workload


def _after_env(workload: Workload, options: list[Option]) -> Workload:
    if unread := [option.name for option in options if option.name in UNREAD_ENV_OPTIONS]:
        raise UsageError(f"llmdoctor does not read `env {unread[0]}`. Give the command and its variables without it.")
    return workload.with_variables({option.value: None for option in options if option.name in ("-u", "--unset")})


def _after_uv(workload: Workload, options: list[Option], inherited: Mapping[str, str]) -> Workload:
    given, env = {option.name: option.value for option in options}, workload.environment(inherited)
    venv = os.path.join(given.get("--project", ""), env.get("UV_PROJECT_ENVIRONMENT", ".venv"))
    if "--active" in given:
        venv = env.get("VIRTUAL_ENV", venv)
    python = ("python", "-m") if given.keys() & {"-m", "--module"} else ()
    unseen = [f"uv run {shlex.join(option.words)}" for option in options if option.name in UNSEEN_UV_OPTIONS]
    workload = replace(workload, command=(*python, *workload.command), skipped=(*workload.skipped, *unseen))
    return workload.activated(os.path.join(venv, "bin/activate"), inherited)
