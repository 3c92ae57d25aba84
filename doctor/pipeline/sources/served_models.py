"""In deploy files, the models that are asked of a server which is started with none."""

import dataclasses
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from doctor.engines.registry import command_lines
from doctor.launch.clients import joined
from doctor.launch.command_line import CommandLine
from doctor.workloads.deploy_file import Server
from doctor.workloads.model_files import ModelFiles


def model_files() -> list[ModelFiles]:
    def of(line: CommandLine[Any]) -> ModelFiles:
        return ModelFiles(line.model_files, lambda path: [*line.command.split(), *line.defining(path)])

    return [of(line) for line in command_lines().values()]


def with_their_models(servers: Sequence[Server]) -> list[Server]:
    """Gives a server a deployment for each model. It unloads one for another, so neighbours see only its first."""
    homes = [server.definition.source for server in servers]
    pairs = list(joined([server.workload for server in servers], command_lines(), homes))
    counts, seen, found = Counter(position for position, _ in pairs), set(), []
    for position, workload in pairs:
        server = dataclasses.replace(servers[position], workload=workload)
        if counts[position] > 1:
            name = f"{server.definition.name} with {os.path.basename(workload.model or '')}"
            machines = () if position in seen else server.machines
            server = dataclasses.replace(server, definition=replace(server.definition, name=name), machines=machines)
        seen.add(position)
        found.append(server)
    return found
