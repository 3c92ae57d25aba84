"""Runs children inside the image, through podman or Docker, in containers that end with the doctor."""

import contextlib
import csv
import io
import os
import re
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from doctor.facts import Facts
from doctor.process import PROBES, Child
from doctor.runners.mounts import Mount, deploy_mounts, device_options, device_variables, hub_variables
from doctor.software.image.docker_copies import copy_name, drop_orphans
from doctor.target import Target, changed_variables

ANSWER_SECONDS = 60.0
IMPORT_SECONDS = 3600.0
NO_RUNTIME = "Neither podman nor a running Docker was found, so nothing can be run inside the image."
# It waits for its pipe to close, which the doctor's death does too.
REMOVER = 'read _; folder=$1; shift; "$@"; rm -rf "$folder"'


class CannotRun(Exception):
    """The image cannot be run here. That says nothing about the deploy."""


@dataclass(frozen=True)
class Runtime:
    """A container engine that has been seen to run this image."""

    program: str
    image: tuple[str, ...]  # the words that name it
    host_env: Mapping[str, str]
    is_podman: bool
    user: str | None = None  # where the container's root is the host's, whose files the doctor could not remove


@dataclass(frozen=True)
class ContainerRunner:
    """How the deploy's image is started for one purpose."""

    runtime: Runtime
    env: Mapping[str, str]
    folder: str
    mounts: tuple[Mount, ...] = ()
    options: tuple[str, ...] = ()

    def given(
        self, *options: str, mounts: Sequence[Mount] = (), env: Mapping[str, str | None] | None = None
    ) -> "ContainerRunner":
        return replace(
            self,
            options=(*self.options, *options),
            mounts=(*self.mounts, *mounts),
            env=changed_variables(self.env, env or {}),
        )

    def sharing_host_namespaces(self) -> "ContainerRunner":
        """Shares the host's network, IPC and process ids, so that ranks can reach each other and their GPU handles."""
        alone = replace(self, options=tuple(each for each in self.options if not each.startswith(("--shm", "--ipc"))))
        return alone.given("--network=host", "--ipc=host", "--pid=host")

    def probe(self, python: str, job: Mapping[str, Any]) -> Child:
        """Runs a kernels_probe job in the image's interpreter. Closing the child removes its container."""
        container = contextlib.ExitStack()
        command = container.enter_context(self.given("--interactive").command([python, str(PROBES / "__main__.py")]))
        return Child(command, job, self.runtime.host_env, afterwards=container.close)

    @contextlib.contextmanager
    def command(self, words: Sequence[str]) -> Iterator[list[str]]:
        """Gives the host's command that runs these words. The container is removed when the block ends."""
        runtime, name = self.runtime, f"llmdoctor-{secrets.token_hex(6)}"
        folder = tempfile.mkdtemp(prefix="llmdoctor-")
        remove = [runtime.program, "rm", "--force", *(["--time", "0"] if runtime.is_podman else ["--volumes"]), name]
        quiet = subprocess.DEVNULL
        remover = subprocess.Popen(
            ["/bin/sh", "-c", REMOVER, "sh", folder, *remove],
            stdin=subprocess.PIPE,
            stdout=quiet,
            stderr=quiet,
            env=runtime.host_env,
            start_new_session=True,
        )
        try:
            run = [runtime.program, "run", "--rm", "--name", name, "--security-opt", "label=disable", *self.options]
            places = ["--workdir", self.folder, *self._mount_options(), *self._variable_options(Path(folder, "env"))]
            user = [] if runtime.is_podman else ["--user", runtime.user or "0:0"]
            yield [*run, *places, *user, "--entrypoint", words[0], *runtime.image, *words[1:]]
        finally:
            with contextlib.suppress(subprocess.TimeoutExpired):
                remover.communicate(timeout=ANSWER_SECONDS)

    def _mount_options(self) -> Iterator[str]:
        for mount in {mount.inside: mount for mount in self.mounts}.values():
            fields = ["type=bind", f"source={mount.outside}", f"target={mount.inside}"]
            line = io.StringIO()
            csv.writer(line, lineterminator="").writerow(fields if mount.is_writable else [*fields, "readonly"])
            yield from ("--mount", line.getvalue())

    def _variable_options(self, file: Path) -> Iterator[str]:
        """Passes variables in a file, since any user can read a command line. A value of several lines cannot be."""
        env = {name: value for name, value in self.env.items() if re.fullmatch(r"[\w.-]+", name)}
        if self.runtime.user:  # whom the image does not know, and who cannot write to its home
            env = {"PYTHONUSERBASE": f"{env.get('HOME')}/.local", "USER": "llmdoctor", **env, "HOME": "/tmp"}
        file.write_text("".join(f"{name}={value}\n" for name, value in env.items() if "\n" not in value))
        yield from ("--env-file", str(file))
        yield from (f"--env={name}={value}" for name, value in env.items() if "\n" in value)


def container_runner_for(facts: Facts, target: Target) -> ContainerRunner | None:
    """Finds a runtime that can start the deploy's image, or None if it has no image. Raises CannotRun."""
    image = target.image
    if image is None:
        if facts.request.image:
            raise CannotRun("The image was not read.")
        return None
    if image.platform.arch != target.platform.arch:
        raise CannotRun(f"The image is for {image.platform.arch}, and this machine is {target.platform.arch}.")
    mounts = (Mount.in_place(PROBES), *deploy_mounts(facts, target))
    has_folder = image.file(image.folder).is_dir() or any(each.inside.startswith(f"{image.folder}/") for each in mounts)
    env = {**image.env, **hub_variables(facts, target)}
    problems = []
    for program in _programs(facts, target):
        try:
            inside = ContainerRunner(_runtime(program, facts, target), env, image.folder if has_folder else "/", mounts)
            _require_start(inside, facts)
        except CannotRun as problem:
            problems.append(str(problem))
        else:
            return inside
    raise CannotRun(problems[0] if problems else NO_RUNTIME)


def container_runner_with_gpus(facts: Facts, target: Target) -> ContainerRunner | None:
    """Gives the runner with the deploy's devices and limits. A runtime may be unable to hand the GPUs over."""
    if inside := container_runner_for(facts, target):
        inside = inside.given(*device_options(facts, inside.runtime.is_podman), env=device_variables(facts))
        _require_start(inside, facts)
    return inside


def _programs(facts: Facts, target: Target) -> list[str]:
    """Lists the installed runtimes, with the deploy's own first, since that one has been given the GPUs."""
    is_dockers = facts.request.container is not None and facts.request.container.runtime == "docker"
    names = ("docker", "podman") if is_dockers else ("podman", "docker")
    return [path for name in names if (path := shutil.which(name, path=target.env.get("PATH")))]


def _runtime(program: str, facts: Facts, target: Target) -> Runtime:
    env, root = target.env, target.software.root
    if "podman" in _output_of([program, "--version"], env).lower():  # it may be installed as `docker`
        return Runtime(program, ("--rootfs", f"{root}:O"), env, is_podman=True)  # an overlay takes what it writes
    is_rootless = "rootless" in _output_of([program, "info", "--format", "{{.SecurityOptions}}"], env)
    user = None if is_rootless or os.getuid() == 0 else f"{os.getuid()}:{os.getgid()}"
    assert facts.stack.image
    name = _docker_image_name(program, facts.stack.image.id, root, env)
    return Runtime(program, ("--pull", "never", name), env, is_podman=False, user=user)


def _docker_image_name(program: str, image_id: str, root: Path, env: Mapping[str, str]) -> str:
    """Gives Docker's name for the image. Docker cannot run a folder, so one that it lacks is imported, once."""
    imported = copy_name(root)
    for name in (image_id, imported):
        with contextlib.suppress(CannotRun):
            _output_of([program, "image", "inspect", name], env)
            return name
    drop_orphans(program, root.parent, env)
    script = 'tar -C "$1" -cf - . | "$2" import - "$3"'
    _output_of(["/bin/sh", "-c", script, "sh", str(root), program, imported], env, IMPORT_SECONDS)
    return imported


def _require_start(inside: ContainerRunner, facts: Facts) -> None:
    """Tries the runtime on something trivial, so that its own problems are never blamed on the deploy."""
    engine = facts.stack.engines.get(facts.plan.engine)
    program = facts.stack.python or (engine and engine.program)
    if not program:
        raise CannotRun(f"{facts.plan.engine} was not found in the image.")
    with inside.given("--network", "none").command([program, "--version"]) as command:
        _output_of(command, inside.runtime.host_env, ok=range(125))  # the higher statuses are the runtime's own


def _output_of(
    command: list[str], env: Mapping[str, str], timeout: float = ANSWER_SECONDS, ok: range = range(1)
) -> str:
    name = os.path.basename(command[0])
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=env,
            timeout=timeout,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CannotRun(f"{name} gave no answer ({type(error).__name__}).") from error
    if done.returncode not in ok:
        lines = [line for line in done.stderr.splitlines() if line.strip() and "--help" not in line]
        raise CannotRun(f"{name} cannot run the image: {lines[-1] if lines else f'status {done.returncode}'}")
    return done.stdout
