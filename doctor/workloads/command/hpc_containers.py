"""Apptainer, Singularity and pyxis. Unlike Docker's, their containers keep the caller's variables and /dev/shm."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from doctor.facts.request import Container
from doctor.workloads.command.options import Option, leading_options
from doctor.workloads.unknown import Unknown, derived, joined, parts_of
from doctor.workloads.workload import Workload

RUNTIMES = ("apptainer", "singularity")
NOT_LIKE_DOCKER = (*RUNTIMES, "pyxis")  # they do not take its options
# Every other option is a switch.
VALUED = re.compile(
    r"-[BHoSW]|--(bind|mount|env|env-file|home|overlay|scratch|workdir|pwd|cwd|app|hostname|network(-args)?|dns|security"
    r"|(add|drop)-caps|apply-cgroups|fusemount|no-mount|memory(-\w+)?|cpus|cpu-shares|cpuset-\w+|pids-limit|pem-path"
    r"|authfile|docker-host|config|device)"
)
CLEANING = {"-e", "--cleanenv", "-C", "--containall", "--compat"}
CONTAINING = {"-c", "--contain", "-C", "--containall", "--compat", "--no-home"}
OF_THE_IMAGE = ("PATH", "LD_LIBRARY_PATH", "CONDA_PREFIX")
PASSED_ON = re.compile(r"(?:APPTAINER|SINGULARITY)ENV_(\w+)")


def action_of(command: Sequence[str]) -> str | None:
    """Gives the action of an Apptainer command, `exec` or `run`, and None for any other command."""
    if not command or os.path.basename(command[0]) not in RUNTIMES:
        return None
    return next((word for word in _after_own_options(command)[:1] if word in ("exec", "run")), None)


def _after_own_options(command: Sequence[str]) -> tuple[str, ...]:
    return leading_options(command[1:], ("-c", "--config").__contains__)[1]


def read_apptainer(outer: Workload, inherited: Mapping[str, str]) -> Workload:
    options, rest = leading_options(_after_own_options(outer.command)[1:], lambda name: bool(VALUED.fullmatch(name)))
    env, names = outer.environment(inherited), _names(options)
    container = _container(str("".join(rest[:1])), options, outer, env)
    settings = [f"{name}={value}" for name, value in outer.env.items() if value and not isinstance(value, Unknown)]
    prefix = (*(("env", *settings) if settings else ()), *outer.prefix)
    workload = _inside(replace(outer, prefix=prefix).started_through(rest[1:]), container, not names & CLEANING)
    masks = {name: value for name, value in env.items() if name.endswith("_VISIBLE_DEVICES") and not outer.allocation}
    passed = {found[1]: value for name, value in env.items() if (found := PASSED_ON.fullmatch(name))}
    workload = workload.with_variables((masks if workload.keeps_variables else {}) | passed)
    for option in options:
        workload = _with_option(workload, option)
    return replace(workload, unreadable=workload.unreadable or _hidden_options(rest))


def _container(image: str, options: list[Option], outer: Workload, env: Mapping[str, str]) -> Container:
    names = _names(options)
    binds = [env.get(f"{each.upper()}_{name}", "") for each in RUNTIMES for name in ("BIND", "BINDPATH")]
    binds += [option.value for option in options if option.name in ("-B", "--bind")]
    own = [] if names & CONTAINING else [env.get("HOME", ""), outer.absolute(), "/tmp"]
    has_nvidia = names & {"--nv", "--nvccli"} or any(env.get(f"{each.upper()}_NV") for each in RUNTIMES)
    return Container(
        runtime=os.path.basename(outer.command[0]),
        image=image.removeprefix("docker://"),
        gpus="all",
        gpu_vendors=("nvidia",) if has_nvidia else ("amd",),  # AMD's need only /dev, which it shares
        volumes=_volumes([*own, *binds], outer),
    )


def _hidden_options(rest: Sequence[str]) -> str | None:
    """Explains an unknown word in the image's place that stood for options, since options or an image follow it."""
    if len(rest) < 2 or not isinstance(rest[0], Unknown) or re.search(r"[=/:]", rest[0]):
        return None
    stands_for_options = rest[1].startswith("-") or re.search(r"\.si[fm]g?$|://", rest[1])
    return rest[0].explanation() if stands_for_options else None


def _names(options: Iterable[Option]) -> set[str]:
    switches = (option.name for option in options)
    return {name for each in switches for name in ([each] if each[:2] == "--" else (f"-{one}" for one in each[1:]))}


def _with_option(workload: Workload, option: Option) -> Workload:
    if option.name in ("--pwd", "--cwd"):
        return workload.in_folder(option.value)
    if option.name == "--env":
        settings = (each.partition("=") for each in re.split(r",(?=[A-Za-z_]\w*=)", option.value))
        return workload.with_variables({name: derived(value, option.value) for name, _, value in settings})
    if option.name in ("--env-file", "--mount", "--memory") and workload.container:
        return workload.without_following(f"{workload.container.runtime} {option.name}")
    return workload


def in_pyxis(outer: Workload, given: Mapping[str, str]) -> Workload:
    image = str(given["--container-image"]).removeprefix("docker://").replace("#", "/")
    volumes = _volumes([given.get("--container-mounts", "")], outer)
    workload = _inside(outer, Container(runtime="pyxis", image=image, gpus="all", volumes=volumes), keeps=True)
    return replace(workload, folder=given.get("--container-workdir"))


def _inside(outer: Workload, container: Container, keeps: bool) -> Workload:
    env = {name: value for name, value in outer.env.items() if keeps and name not in OF_THE_IMAGE}
    return replace(outer, container=container, env=env, keeps_variables=keeps, activate=None, folder=outer.absolute())


def _volumes(lists: Iterable[str], outer: Workload) -> dict[str, str]:
    """Leaves out a mount that is not wholly known. What lies in it is then out of sight."""
    volumes = {}
    for each in lists:
        known = joined(["\0" if isinstance(part, Unknown) else part for part in parts_of(each)])
        for bind in (bind for bind in known.split(",") if bind and "\0" not in bind):
            outside, inside, *_ = [*bind.split(":"), ""]
            if not isinstance(whole := outer.absolute(outside), Unknown):
                volumes[inside.rstrip("/") or whole] = whole
    return volumes
