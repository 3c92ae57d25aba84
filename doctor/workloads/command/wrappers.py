"""Programs such as env, sudo and `uv run`, which only start the command that follows them."""

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import replace

from doctor.workloads.command.conda import after_conda_run, is_conda_run
from doctor.workloads.command.options import Option, leading_options
from doctor.workloads.command.slurm import after_srun
from doctor.workloads.unknown import derived
from doctor.workloads.workload import Workload

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.S)
# Each wrapper, and those of its options that take a value.
WRAPPERS = {
    "command": "",
    "dumb-init": "-r --rewrite",
    "env": "-u --unset -C --chdir -S --split-string",
    "exec": "-a",
    "ionice": "-c --class -n --classdata",
    "nice": "-n --adjustment",
    "nohup": "",
    "nvidia_entrypoint.sh": "",  # of NVIDIA's images
    "numactl": "-N --cpunodebind -C --physcpubind -i --interleave -p --preferred -P --preferred-many -m --membind",
    "setsid": "",
    "stdbuf": "-i --input -o --output -e --error",
    "sudo": "-u --user -g --group -D --chdir -p --prompt -C --close-from -T --command-timeout -R --chroot",
    "taskset": "",
    "time": "-f --format -o --output",
    "timeout": "-k --kill-after -s --signal",
    "tini": "-p -e",
    "uv run": (
        "-p --python -w --with --with-editable --with-requirements --project --directory --package --extra --no-extra"
        " --group --no-group --only-group --env-file --index --default-index -i --index-url --extra-index-url -f"
        " --find-links --index-strategy --prerelease --link-mode --cache-dir --config-file --color"
    ),
}
FOLDER_OPTIONS = (("env", "-C"), ("env", "--chdir"), ("sudo", "-D"), ("sudo", "--chdir"), ("uv run", "--directory"))
WITH_AN_OPERAND = ("taskset", "timeout")  # a mask or a duration precedes the command
# They change what is judged: the variables.
UNREAD_OPTIONS = {"env": ("-", "-i", "--ignore-environment", "-S", "--split-string")}
UNREAD = "llmdoctor does not read through `{}`, which may change what the server is given. Give its command without it."
# They give the command packages or variables that are in no environment on disk.
UNSEEN_UV_OPTIONS = ("-w", "--with", "--with-editable", "--with-requirements", "--env-file", "--isolated")


def unwrapped(workload: Workload, inherited: Mapping[str, str]) -> Workload:
    """Takes the wrappers and assignments off the front of the command, and keeps what they do."""
    while command := _with_run_first(workload.command):
        if assigned := ASSIGNMENT.fullmatch(command[0]):
            value = derived(assigned[2], command[0])
            workload = replace(workload, command=command[1:]).with_variables({assigned[1]: value})
        elif wrapper := _wrapper_of(command):
            workload = _without(wrapper, replace(workload, command=command), inherited)
        elif os.path.basename(command[0]) == "srun":
            workload = after_srun(workload, inherited)
        elif is_conda_run(command):
            workload = after_conda_run(workload, inherited)
        elif _is_submitted_within_job(workload):
            workload = workload.started_through(command[command.index("--") + 1 :])
        elif command[0] == "--":
            workload = replace(workload, command=command[1:])
        else:
            break
    return workload


def _is_submitted_within_job(workload: Workload) -> bool:
    """Tells whether a Slurm job submits this command to the Ray cluster on its own nodes."""
    command = workload.command
    is_plain = "--" in command and not any(word.startswith("--runtime-env") for word in command)
    return bool(workload.allocation) and command[:3] == ("ray", "job", "submit") and is_plain


def _with_run_first(command: tuple[str, ...]) -> tuple[str, ...]:
    """Moves `run` before uv's own options, which may stand on either side of it."""
    if command and os.path.basename(command[0]) == "uv":
        options, rest = leading_options(command[1:], WRAPPERS["uv run"].split().__contains__)
        if rest[:1] == ("run",):
            return (command[0], "run", *(word for option in options for word in option.words), *rest[1:])
    return command


def _wrapper_of(command: tuple[str, ...]) -> str | None:
    program = os.path.basename(command[0])
    if program == "command" and command[1:2] in (("-v",), ("-V",)):  # it only looks for the program
        return None
    return next((name for name in (program, " ".join([program, *command[1:2]])) if name in WRAPPERS), None)


def _without(wrapper: str, workload: Workload, inherited: Mapping[str, str]) -> Workload:
    valued = WRAPPERS[wrapper].split()
    options, command = leading_options(workload.command[len(wrapper.split()) :], valued.__contains__)
    command = command[1:] if wrapper in WITH_AN_OPERAND else command
    workload = replace(workload, command=command, is_detached=workload.is_detached or wrapper == "setsid")
    for option in options:
        if option.name in UNREAD_OPTIONS.get(wrapper, ()):
            workload = replace(workload, unreadable=UNREAD.format(f"{wrapper} {option.name}"))
        if wrapper == "numactl" and option.name in ("-m", "--membind"):  # less RAM can be had than is judged
            workload = workload.without_following("numactl --membind")
        if (wrapper, option.name) in FOLDER_OPTIONS:
            workload = workload.in_folder(option.value)
    if wrapper == "env":
        return _after_env(workload, options)
    return _after_uv(workload, options, inherited) if wrapper == "uv run" else workload


def _after_env(workload: Workload, options: list[Option]) -> Workload:
    split = [word for option in options if option.name in ("-S", "--split-string") for word in option.value.split()]
    workload = replace(workload, command=(*split, *workload.command))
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
