"""The command that runs the doctor inside a deploy's image."""

import re
import shlex
from collections.abc import Iterator

from doctor.facts import Request
from doctor.facts.machine import Machine
from doctor.workloads.command.docker import run_options
from doctor.workloads.command.hpc_containers import NOT_LIKE_DOCKER
from doctor.workloads.command.options import Option

# They would hide the doctor's report, need a terminal, or clash with the server that is running.
NOT_FOR_THE_DOCTOR = re.compile(r"-[ditPq]+(=.*)?|-p|--(detach|interactive|tty|name|publish|publish-all|restart|rm)")
SWITCHES_BEFORE_ANOTHER = re.compile(r"^-[ditPq]+")  # as in -dv
# A machine that has no GPU refuses these.
FOR_GPUS = re.compile(r"--gpus .*|--device .*|--runtime (nvidia|amd)|--group-add (video|render)")
BUNDLE = '-v "$PWD/llmdoctor-bundle:/llmdoctor:ro"'
SNAPSHOT_INSIDE = "/llmdoctor-machine.json"


def doctor_inside(request: Request, machine: Machine, usual_program: str, before_start: str | None) -> str | None:
    """`machine` is as the container sees it. `before_start` is what the image's own entrypoint would run first."""
    container = request.container
    if container is None or container.runtime in NOT_LIKE_DOCKER:
        return None
    check = ["check", *_settings(request), "--", *_command(request, machine, usual_program)]
    entry = ["/llmdoctor/bin/llmdoctor", container.image, *check]
    if before_start:
        entry = ["sh", container.image, "-c", f'{before_start}; exec /llmdoctor/bin/llmdoctor "$@"', "sh", *check]
    options, _ = run_options(container.options)
    kept = [word for option in options if _is_kept(option, request) for word in _without_switches(option)]
    mounts = [BUNDLE, _snapshot_mount(request.machine)] if request.machine else [BUNDLE]
    return " ".join([shlex.join([container.runtime, "run", "--rm", *kept]), *mounts, "--entrypoint", shlex.join(entry)])


def _is_kept(option: Option, request: Request) -> bool:
    is_elsewhere = request.machine or request.gpu
    needs_gpu = FOR_GPUS.fullmatch(f"{option.name} {option.value}")
    return not (NOT_FOR_THE_DOCTOR.fullmatch(option.name) or (is_elsewhere and needs_gpu))


def _without_switches(option: Option) -> list[str]:
    return [SWITCHES_BEFORE_ANOTHER.sub("-", option.words[0]), *option.words[1:]]


def _snapshot_mount(path: str) -> str:
    """A runtime takes a relative path for the name of a volume."""
    start = "" if path.startswith("/") else '"$HOME"/' if path.startswith("~/") else '"$PWD"/'
    return f"-v {start}{shlex.quote(path.removeprefix('~/'))}:{SNAPSHOT_INSIDE}:ro"


def _settings(request: Request) -> Iterator[str]:
    """Yields those that the launch command does not state."""
    stated = {
        "--engine": request.engine,
        "--machine": request.machine and SNAPSHOT_INSIDE,
        "--gpu": request.gpu,
        "--driver": request.driver,
        "--fail-on": "warn" if request.fail_on == "warn" else None,
    }
    for flag, value in (*stated.items(), *(("--ignore", entry) for entry in request.ignore)):
        yield from (flag, value) if value else ()
    if request.assume_idle and not (request.machine or request.gpu):
        yield "--assume-idle"


def _command(request: Request, machine: Machine, usual_program: str) -> list[str]:
    """On named hardware no runtime chooses the GPUs, so a mask in the command stands in for its choice."""
    launch = request.launch
    assert launch and launch.container
    gpus = machine.visible_gpus("nvidia") or machine.visible_gpus("amd")
    is_narrowed = launch.container.gpus != "all" or machine.masks
    if not ((request.machine or request.gpu) and gpus and is_narrowed):
        return [*launch.program, *launch.arguments]
    mask = f"CUDA_VISIBLE_DEVICES={','.join(str(gpu.index) for gpu in gpus)}"
    return ["env", mask, *(launch.program or usual_program.split()), *launch.arguments]
