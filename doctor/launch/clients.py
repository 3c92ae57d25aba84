"""Joins a server that is started with no model to the clients that ask it for one."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

from doctor.errors import UsageError
from doctor.launch.environment import located_model
from doctor.launch.parsing import parse
from doctor.launch.recognising import CommandLines, Start, engine_of_image, start_of
from doctor.workloads.allowed_paths import OUTSIDE, is_withheld
from doctor.workloads.unknown import Unknown
from doctor.workloads.workload import Workload


class _Role(NamedTuple):
    engine: str
    asks: dict[str, Any] | None  # a client's values. None for a server.


def joined(
    workloads: Sequence[Workload], lines: CommandLines, homes: Sequence[object] = ()
) -> Iterator[tuple[int, Workload]]:
    """Yields each server once for each model that is asked of it, with its position among the workloads.

    A client asks the servers that have its own one of `homes`, or else all. With none in sight, it stands for one.
    """
    roles = {place: role for place, workload in enumerate(workloads) if (role := _role(workload, lines))}
    asked = _models_asked(roles, lines, homes)
    for place, workload in enumerate(workloads):
        models, is_client = asked.get(place, []), place in roles and roles[place].asks is not None
        if withheld := next((each for each in models if each[0] in "/." and is_withheld(each)), None):
            yield place, replace(workload, unreadable=OUTSIDE.format(withheld))
        elif models and not is_client:
            yield from ((place, replace(workload, model=model)) for model in dict.fromkeys(models))
        elif models or not is_client:
            yield place, workload


def _models_asked(roles: dict[int, _Role], lines: CommandLines, homes: Sequence[object]) -> dict[int, list[str]]:
    def servers_of(client: int) -> list[int]:
        found = [place for place, role in roles.items() if role == _Role(roles[client].engine, None)]
        return [place for place in found if homes and homes[place] == homes[client]] or found or [client]

    asked: dict[int, list[str]] = {}
    for engine in {role.engine for role in roles.values()}:
        clients = {place: role.asks for place, role in roles.items() if role.engine == engine and role.asks}
        for client in compress(clients, lines[engine].loaded_by(list(clients.values()))):
            for server in servers_of(client):
                asked.setdefault(server, []).append(clients[client]["model_id"])
    return asked


def _role(workload: Workload, lines: CommandLines) -> _Role | None:
    """Tells a server from a client. Gives None for another kind of engine, or a command that is not whole."""
    engine = workload.container and engine_of_image(workload.container.image, lines)
    start = start_of(workload.command, lines) or (Start(engine, 0) if engine else None)
    if workload.unreadable or start is None or not lines[start.engine].serving_arguments:
        return None
    line, arguments = lines[start.engine], workload.command[start.program_length :]
    if not arguments or re.fullmatch(line.server_subcommands, arguments[0]):
        return _Role(start.engine, None)
    parsed = parse(arguments, {}, line)
    model = parsed.values.get("model_id")
    if not model or isinstance(model, Unknown) or parsed.refused or parsed.unmodelled:
        return None
    try:
        return _Role(
            start.engine, parsed.values | {"model_id": os.path.expanduser(located_model(model, workload, line))}
        )
    except UsageError:  # its folder is unknown, as its own report will say
        return None
