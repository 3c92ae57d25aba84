"""The environments of conda, mamba and micromamba."""

import os
from collections.abc import Mapping, Sequence

from doctor.workloads.command.options import leading_options
from doctor.workloads.unknown import Unknown, derived
from doctor.workloads.workload import Workload

MANAGERS = ("conda", "mamba", "micromamba")
VALUED = ("-n", "--name", "-p", "--prefix", "--cwd", "-r", "--root-prefix", "-e", "--env", "-a", "--attach", "--label")
USUAL_ROOTS = (".conda", "miniconda3", "miniforge3", "anaconda3", "micromamba")  # in the home folder


def activated_by(words: Sequence[str]) -> str | None:
    """Gives the environment that `conda activate` or `source activate` names, and None for any other command."""
    if words[0] not in (*MANAGERS, "source", ".") or words[1:2] != ["activate"]:
        return None
    return next((word for word in words[2:] if not word.startswith("-")), "base")


def in_environment(workload: Workload, name: str, inherited: Mapping[str, str], written: str) -> Workload:
    """Puts an environment on PATH. One that is not on this machine is listed as not followed."""
    env = workload.environment(inherited)
    places = [workload.absolute(name)] if "/" in name else _places(name, env)
    folder = next((each for each in places if os.path.isdir(os.path.join(each, "conda-meta"))), None)
    if folder is None or workload.container or isinstance(name, Unknown) or isinstance(folder, Unknown):
        return workload.without_following(written)
    path = env.get("PATH", os.defpath)
    path = derived(os.path.join(folder, "bin") + os.pathsep + path, path)
    return workload.with_variables({"PATH": path, "CONDA_PREFIX": folder})


def _places(name: str, env: Mapping[str, str]) -> list[str]:
    roots = [os.path.dirname(os.path.dirname(env.get("CONDA_EXE", ""))), env.get("MAMBA_ROOT_PREFIX", "")]
    roots += [os.path.join(env["HOME"], each) for each in USUAL_ROOTS if "HOME" in env]
    roots = list(filter(None, roots))
    folders = [*env.get("CONDA_ENVS_PATH", "").split(os.pathsep), *(os.path.join(root, "envs") for root in roots)]
    return roots if name == "base" else [os.path.join(folder, name) for folder in folders if folder]


def is_conda_run(command: Sequence[str]) -> bool:
    return os.path.basename(command[0]) in MANAGERS and tuple(command[1:2]) == ("run",)


def after_conda_run(workload: Workload, inherited: Mapping[str, str]) -> Workload:
    options, command = leading_options(workload.command[2:], VALUED.__contains__)
    written = f"{os.path.basename(workload.command[0])} run"
    for option in options:
        if option.name in ("-n", "--name", "-p", "--prefix"):
            name = workload.absolute(option.value) if option.name in ("-p", "--prefix") else option.value
            workload = in_environment(workload, name, inherited, written)
        elif option.name == "--cwd":
            workload = workload.in_folder(option.value)
        elif option.name in ("-e", "--env"):
            name, _, value = option.value.partition("=")
            workload = workload.with_variables({name: derived(value, option.value)})
    return workload.started_through(command)
