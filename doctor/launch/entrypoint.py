"""What an image adds to a launch command: its entrypoint, its default arguments, its variables and its folder."""

from dataclasses import replace
from typing import NamedTuple

from doctor.errors import UsageError
from doctor.facts.stack import Image
from doctor.launch.recognising import CommandLines, server_test, start_of
from doctor.workloads.command.servers import servers_in
from doctor.workloads.workload import Workload


class ImageStart(NamedTuple):
    """How an image starts its container."""

    name: str
    entrypoint: tuple[str, ...] = ()
    arguments: tuple[str, ...] = ()
    env: dict[str, str] = {}
    folder: str | None = None
    unseen: Image | None = None  # for one that could not be had, of which the rest is then empty


def started_by(image: ImageStart, workload: Workload, lines: CommandLines) -> Workload:
    """Puts the command after the entrypoint, as `docker run` does."""
    container = workload.container
    workload = replace(workload, image_env=image.env, folder=workload.folder or (image.folder if container else None))
    if _replaces_entrypoint(image, workload, lines):
        return workload
    words = workload.command or image.arguments
    # An entrypoint that cannot be followed is taken to run its arguments, or to pass them to the engine.
    server = _server((*image.entrypoint, *words), workload, lines) or _server(words, workload, lines)
    if server is None:
        are_flags = "".join(words[:1]).startswith("-") and "--help" not in words
        return replace(workload, command=words) if are_flags else workload
    if container is None:
        return server
    return replace(
        server, prefix=(container.runtime, "run", *container.options, "--entrypoint", "env", container.image)
    )


def _replaces_entrypoint(image: ImageStart, workload: Workload, lines: CommandLines) -> bool:
    """Tells whether the command runs in the entrypoint's place, as one that names its own server mostly does."""
    start = start_of((*image.entrypoint, *workload.command), lines)
    is_a_server = start is not None and start.program_length <= len(image.entrypoint)
    if workload.container and workload.container.keeps_entrypoint and is_a_server:
        return False
    return "--entrypoint" in workload.prefix or start_of(workload.command, lines) is not None


def _server(command: tuple[str, ...], workload: Workload, lines: CommandLines) -> Workload | None:
    is_server = server_test(lines, takes_any_image=False)
    try:
        servers = servers_in(replace(workload, command=command), workload.image_env or {}, is_server)
    except UsageError:
        return None
    return servers[0] if len(servers) == 1 and start_of(servers[0].command, lines) else None
