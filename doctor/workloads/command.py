"""The workloads in a command, as it would be typed at a prompt."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from doctor.errors import UsageError
from doctor.workloads.docker import is_container_command, prefix_of, read_run
from doctor.workloads.unknown import Unknown
from doctor.workloads.workload import Workload
from doctor.workloads.wrappers import unwrapped

SHELLS = ("sh", "bash", "dash", "zsh", "ash")
LOST_BACKSLASH = (
    "The shell would run {} as a command of its own. A backslash may be missing from the line before it,"
    " or be followed by a space or a comment."
)


# Whether an engine is started by this command or, where one is given, by this image's entrypoint.
IsServer = Callable[[Sequence[str], str | None], bool]


class _Program(NamedTuple):
    workload: Workload
    in_script: bool  # so it may be any of several commands, rather than the entrypoint's arguments

    @property
    def image(self) -> str | None:
        container = self.workload.container
        return container.image if container and not self.in_script else None


def read_command(words: Sequence[str], env: Mapping[str, str], is_server: IsServer) -> list[Workload]:
    """Gives the servers that a shell line starts. A plain command is taken as it is, whatever it starts."""
    is_quoted_whole = len(words) == 1 and " " in words[0].strip()
    command = ("sh", "-c", *words) if is_quoted_whole else tuple(words)
    programs = list(_programs(Workload(command=command), env, in_script=False))
    is_plain = len(programs) == 1 and not programs[0].in_script
    servers = [programs[0].workload] if is_plain else _servers_among(programs, is_server)
    for server in servers:
        _insist_on_known([*server.command, *server.env.values()])
    return servers


def _programs(workload: Workload, env: Mapping[str, str], in_script: bool) -> Iterator[_Program]:
    workload = unwrapped(workload, env)
    if (script := _script_of(workload.command)) is not None:
        from doctor.workloads.shell import commands_in  # most commands need no parser

        _insist_on_known([script])
        for command in commands_in(script, workload, env):
            yield from _programs(command, env, in_script=True)
    elif is_container_command(workload.command) and not workload.container:
        _insist_on_known(workload.command)
        started = read_run(workload, env)
        for inner in _programs(started, env, in_script=False):
            yield inner._replace(workload=replace(inner.workload, prefix=prefix_of(inner.workload, started)))
    elif workload.command or not in_script:
        yield _Program(workload, in_script)


def _script_of(command: tuple[str, ...]) -> str | None:
    if not command or os.path.basename(command[0]) not in SHELLS:
        return None
    return next((script for flag, script in pairwise(command) if re.fullmatch(r"-[a-z]*c[a-z]*", flag)), None)


def _servers_among(programs: list[_Program], is_server: IsServer) -> list[Workload]:
    servers, others = [], []
    for program in programs:
        if is_server(program.workload.command, program.image):
            servers.append(program.workload)
        else:
            others.append(program.image or program.workload.command[0])
    if strays := [name for name in others if name.startswith("-")]:
        raise UsageError(LOST_BACKSLASH.format(strays[0]))
    if not servers:
        _insist_on_known(others)
        raise UsageError(
            "The shell line starts no server that llmdoctor knows. Give the engine's own command after --."
        )
    return [replace(server, skipped=(*server.skipped, *others)) for server in servers]


def _insist_on_known(words: Sequence[str | None]) -> None:
    for word in words:
        if isinstance(word, Unknown):
            raise UsageError(f"The shell line {word.problem}.")
