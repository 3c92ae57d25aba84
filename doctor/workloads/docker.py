"""`docker run`: what the container is given. It is never started."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from doctor.errors import UsageError
from doctor.facts import MIB, Container
from doctor.workloads.options import Option, leading_options
from doctor.workloads.workload import Workload

RUNTIMES = ("docker", "podman", "nerdctl")
# Every other option of `docker run` takes a value.
SWITCH = re.compile(
    r"-[ditPq]|--(rm|detach|interactive|tty|init|privileged|read-only|publish-all|no-healthcheck|oom-kill-disable"
    r"|sig-proxy|quiet|replace|use-api-socket|no-hosts)"
)
GLOBAL_SWITCH = re.compile(r"-[Dr]|--(debug|tls|tlsverify|remote)")
LONG_NAMES = {"-e": "--env", "-v": "--volume", "-m": "--memory"}
DEFAULT_SHM_BYTES = 64 * MIB
COMPOSE = (
    "A Compose service's image, GPUs and command are in its file, which llmdoctor does not read."
    " Give the same service as a `docker run` command."
)


def run_options(words: Sequence[str]) -> tuple[list[Option], tuple[str, ...]]:
    return leading_options(words, lambda name: not SWITCH.fullmatch(name))


def _after_run(words: Sequence[str]) -> tuple[str, ...] | None:
    """Gives the words after `docker run`, or None for any other command."""
    program = os.path.basename(words[0]) if words else ""
    _, rest = leading_options(words[1:], lambda name: not GLOBAL_SWITCH.fullmatch(name))
    if program in ("docker-compose", "podman-compose") or (program in RUNTIMES and rest[:1] == ("compose",)):
        if {"run", "up"} & set(rest):
            raise UsageError(COMPOSE)
        return None
    rest = rest[1:] if rest[:1] == ("container",) else rest
    return rest[1:] if program in RUNTIMES and rest[:1] == ("run",) else None


def is_container_command(words: Sequence[str]) -> bool:
    return _after_run(words) is not None


def read_run(outer: Workload, inherited: Mapping[str, str]) -> Workload:
    """Gives what `docker run` starts inside its container."""
    options, rest = run_options(_after_run(outer.command) or ())
    if not rest:
        raise UsageError("The container command names no image.")
    given: dict[str, list[str]] = {}
    for option in options:
        given.setdefault(LONG_NAMES.get(option.name, option.name), []).append(option.value)
    last = {name: values[-1] for name, values in given.items()}
    env, volumes = _variables(given, outer.environment(inherited)), dict(_volumes(given))
    shares_shm = last.get("--ipc") == "host" or "/dev/shm" in volumes
    container = Container(
        runtime=os.path.basename(outer.command[0]),
        image=rest[0],
        options=tuple(word for option in options if option.name != "--entrypoint" for word in option.words),
        gpus=_gpus(given, env),
        shm_bytes=None if shares_shm else _bytes(last, "--shm-size") or DEFAULT_SHM_BYTES,
        memory_bytes=_bytes(last, "--memory"),
        volumes=volumes,
    )
    entrypoint, up_to_image = last.get("--entrypoint", "").split(), len(outer.command) - len(rest) + 1
    return Workload(
        command=(*entrypoint, *rest[1:]),
        env=env,
        container=container,
        prefix=() if entrypoint else outer.command[:up_to_image],
        skipped=outer.skipped,
    )


def prefix_of(inner: Workload, started: Workload) -> tuple[str, ...]:
    """Gives the words that start the container, set to take the inner command itself so that flags can follow."""
    container, wrapping = started.container, len(started.command) - len(inner.command)
    assert container
    if started.prefix and started.command[wrapping:] == inner.command:
        return (*started.prefix, *started.command[:wrapping])
    added = {name: value for name, value in inner.env.items() if value not in (None, started.env.get(name))}
    variables = [word for name, value in added.items() for word in ("-e", f"{name}={value}")]
    return (container.runtime, "run", *container.options, *variables, "--entrypoint", "env", container.image)


def _variables(given: Mapping[str, list[str]], host_env: Mapping[str, str]) -> dict[str, str | None]:
    """A name with no value takes the host's."""
    lines = [line for file in given.get("--env-file", []) for line in _env_file(file)] + given.get("--env", [])
    settings = (line.partition("=") for line in lines)
    return {name: value if has_value else host_env.get(name) for name, has_value, value in settings}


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
    """Finds a path of the container on the host. It is None when only the image or a named volume has it."""
    for inside in sorted(container.volumes, key=len, reverse=True):
        if PurePosixPath(path).is_relative_to(inside):
            outside = os.path.expanduser(container.volumes[inside])
            is_folder = outside.startswith(("/", "."))
            return os.path.abspath(Path(outside, PurePosixPath(path).relative_to(inside))) if is_folder else None
    return None
