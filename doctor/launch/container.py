"""`docker run`: what the container is given. It is never started."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from doctor.errors import UsageError
from doctor.facts import MIB, Container, Request

RUNTIMES = ("docker", "podman", "nerdctl")
SWITCH = re.compile(
    r"-[ditPq]+|--(rm|detach|interactive|tty|init|privileged|read-only|publish-all|no-healthcheck|oom-kill-disable"
    r"|sig-proxy|quiet|replace|use-api-socket|no-hosts)(=\w+)?"
)
LONG_NAMES = {"-e": "--env", "-v": "--volume", "-m": "--memory"}
DEFAULT_SHM_BYTES = 64 * MIB
# They would hide the doctor's report, or clash with the server that is running.
NOT_FOR_THE_DOCTOR = ("-d", "--detach", "--name", "-p", "--publish", "--restart", "--rm")


class Run(NamedTuple):
    container: Container
    env: dict[str, str | None]
    prefix: list[str]  # up to and with the image
    entrypoint: list[str]
    arguments: list[str]


def is_container_command(words: Sequence[str]) -> bool:
    return bool(words) and os.path.basename(words[0]) in RUNTIMES and "run" in words[1:3]


def _options(words: Sequence[str]) -> Iterator[tuple[str, str, list[str]]]:
    """Each one's name, its value and the words that it took, up to the image."""
    position = 0
    while position < len(words) and (word := words[position]).startswith("-"):
        joined = re.fullmatch(r"(--[\w-]+)=(.*)|(-\w)=?(.+)", word, re.S)
        taken = list(words[position : position + (1 if joined or SWITCH.fullmatch(word) else 2)])
        if joined and not SWITCH.fullmatch(word):
            yield joined[1] or joined[3], joined[2] or joined[4] or "", taken
        else:
            yield word, taken[-1], taken
        position += len(taken)


def read_run(words: Sequence[str], host_env: Mapping[str, str]) -> Run:
    start = words.index("run") + 1
    options = list(_options(words[start:]))
    end = start + sum(len(taken) for *_, taken in options)
    if end >= len(words):
        raise UsageError("The container command names no image.")
    given: dict[str, list[str]] = {}
    for name, value, _ in options:
        given.setdefault(LONG_NAMES.get(name, name), []).append(value)
    last = {name: values[-1] for name, values in given.items()}
    lines = [line for file in given.get("--env-file", []) for line in _env_file(file)] + given.get("--env", [])
    env = {name: value if has else host_env.get(name) for name, has, value in (line.partition("=") for line in lines)}
    volumes = dict(_volumes(given))
    shares_shm = last.get("--ipc") == "host" or "/dev/shm" in volumes
    container = Container(
        runtime=next(name for word in words if (name := os.path.basename(word)) in RUNTIMES),
        image=words[end],
        options=tuple(word for name, _, taken in options if name != "--entrypoint" for word in taken),
        gpus=_gpus(given, env),
        shm_bytes=None if shares_shm else _bytes(last, "--shm-size") or DEFAULT_SHM_BYTES,
        memory_bytes=_bytes(last, "--memory"),
        volumes=volumes,
    )
    return Run(container, env, list(words[: end + 1]), last.get("--entrypoint", "").split(), list(words[end + 1 :]))


def _env_file(path: str) -> list[str]:
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"--env-file: {path} cannot be read: {error}") from error
    return [line.strip() for line in lines if line.strip() and not line.lstrip().startswith("#")]


def _volumes(given: Mapping[str, list[str]]) -> Iterator[tuple[str, str]]:
    for volume in given.get("--volume", []):
        outside, inside, *_ = [*volume.split(":"), ""]
        yield inside.rstrip("/") or outside, outside
    for mount in given.get("--mount", []):
        fields = dict(field.partition("=")[::2] for field in mount.split(","))
        if target := fields.get("target") or fields.get("dst") or fields.get("destination"):
            yield target.rstrip("/"), fields.get("source") or fields.get("src") or ""


def _gpus(given: Mapping[str, list[str]], env: Mapping[str, str | None]) -> str | None:
    devices = [device.partition("=")[2] for device in given.get("--device", []) if device.startswith("nvidia.com/gpu=")]
    if "--gpus" in given:
        value = given["--gpus"][-1].strip("\"'")
        found = re.search(r"device=[\w,-]+?(?=,\w+=|$)|(?:^|count=)(\d+)", value)
        return (found[1] or found[0]) if found else "all"
    if "nvidia" in given.get("--runtime", []):
        devices = [env.get("NVIDIA_VISIBLE_DEVICES") or "all"]
    if "/dev/kfd" in " ".join(given.get("--device", [])) or "all" in devices:
        return "all"
    return f"device={','.join(devices)}" if devices else None


def _bytes(given: Mapping[str, str], option: str) -> int | None:
    if option not in given:
        return None
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)i?b?", given[option].lower())):
        raise UsageError(f"{option}: {given[option]!r} is not a size, such as 512m or 8g.")
    return int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " ")) or None


def on_host(path: str, container: Container) -> str | None:
    """Where a path of the container lies on the host. None when only the image or a named volume has it."""
    for inside in sorted(container.volumes, key=len, reverse=True):
        if PurePosixPath(path).is_relative_to(inside):
            outside = os.path.expanduser(container.volumes[inside])
            is_folder = outside.startswith(("/", "."))
            return os.path.abspath(Path(outside, PurePosixPath(path).relative_to(inside))) if is_folder else None
    return None


def doctor_inside(request: Request) -> str:
    """The command that judges the same deploy from within its image."""
    container = request.container
    assert request.launch and container
    kept = [word for name, _, taken in _options(container.options) if name not in NOT_FOR_THE_DOCTOR for word in taken]
    check = ["check", "--engine", request.engine, "--", *request.launch.program, *request.launch.arguments]
    entry = ["/llmdoctor/bin/llmdoctor", container.image, *check]
    if request.engine == "tgi":  # its entrypoint runs ldconfig, without which Triton cannot find the driver
        entry = ["sh", container.image, "-c", 'ldconfig; exec /llmdoctor/bin/llmdoctor "$@"', "sh", *check]
    bundle = '-v "$PWD/llmdoctor-bundle:/llmdoctor:ro"'
    return f"{shlex.join([container.runtime, 'run', '--rm', *kept])} {bundle} --entrypoint {shlex.join(entry)}"
