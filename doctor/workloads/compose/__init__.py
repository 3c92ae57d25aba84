"""Compose files, read as `docker compose` reads them."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from msgspec import structs

from doctor.workloads.compose.edits import definition_of
from doctor.workloads.compose.grouping import projects_in
from doctor.workloads.compose.project import Project, has_image
from doctor.workloads.compose.service import Service
from doctor.workloads.compose.values import Value
from doctor.workloads.deploy_file import DeployFile, Reading, Server, marked_at
from doctor.workloads.placeholders import revealed, unknown_among
from doctor.workloads.unparsed_servers import unparsed_servers

USUAL_NAME = re.compile(r"(docker-|podman-)?compose([.-].*)?\.ya?ml")
# A chart's values and a CI pipeline may have `services` too, but as a list, or with no image in a service.
SERVICES = re.compile(r"""(?m)^["']?services["']?[ \t]*:[ \t]*(&\S+[ \t]*)?(#.*)?(\{|(\n[ \t]*(#.*)?)+[\w"'<])""")
SERVICE_FIELD = re.compile(r"""\b(image|build|extends|command|environment|deploy|gpus|shm_size)["']?[ \t]*:""")
TOP_LEVEL = re.compile(r"version|name|include|services|models|networks|volumes|secrets|configs|x-.*")
MAX_REPLICAS = 64


def recognises(file: DeployFile) -> bool:
    text = file.text
    if re.search(r"""(?m)^apiVersion:|\A\s*\{\s*"apiVersion"|\A#!""", text):
        return False
    if USUAL_NAME.fullmatch(os.path.basename(file.name)):
        return True
    if file.path and file.path.suffix not in (".yaml", ".yml", ".json") and file.is_found:
        return False
    is_json = text.lstrip().startswith("{") and re.search(r'"services"\s*:\s*\{', text)
    return bool((is_json or SERVICES.search(text)) and SERVICE_FIELD.search(text))


def read(files: Sequence[DeployFile], reading: Reading) -> list[Server]:
    servers: list[Server] = []
    for project in projects_in(files, reading.env):
        for server in _servers(project, reading):
            same = next((place for place, each in enumerate(servers) if _is_same(each, server)), None)
            if same is None:
                servers.append(_named_apart(server, servers, project))
            else:  # a variant of the project leaves this service as it is
                servers[same] = replace(servers[same], machines=(*servers[same].machines, *server.machines))
    return servers


def _is_same(one: Server, other: Server) -> bool:
    return one.definition == other.definition and one.workload == other.workload


def _named_apart(server: Server, earlier: list[Server], project: Project) -> Server:
    definition = server.definition
    if all((each.definition.name, each.definition.source) != (definition.name, definition.source) for each in earlier):
        return server
    name = f"{definition.name} with {os.path.basename(project.files[-1].name)}"
    return replace(server, definition=structs.replace(definition, name=name))


def _servers(project: Project, reading: Reading) -> Iterator[Server]:
    for key, value in project.model.entries().items():
        if not TOP_LEVEL.fullmatch(key):
            yield from _unparsed(value, f"Compose has no `{key}` at the top of a file", reading)
    for name in project.services:
        service = Service(name, project, reading.is_server)
        if not (workloads := service.servers()):
            if not has_image(service.fields):
                yield from _unparsed(service.fields, "it has no `image` and no `build`", reading)
            continue
        replicas = service.fields["deploy"]["replicas"] or service.fields["scale"]
        if error := unknown_among(replicas.text()):
            workloads = [each.failed_with(error) for each in workloads]
        else:
            workloads *= _count(replicas)
        for number, workload in enumerate(workloads, 1):
            definition = definition_of(service, f"{name}-{number}" if len(workloads) > 1 else name)
            yield Server(
                definition=marked_at(definition, workload.unreadable_at),
                workload=workload,
                machines=_machines(service.fields, project),
                secrets=tuple(filter(None, service.secrets())),
            )


def _unparsed(value: Value, why: str, reading: Reading) -> list[Server]:
    text = "\n".join(value.origin.lines[value.line - 1 : value.span.stop])
    return unparsed_servers(value.label, "compose", text, value.source, why, reading.is_server)


def _count(replicas: Value) -> int:
    text = replicas.text() or "1"
    if not re.fullmatch(r"[0-9]{1,4}", text) or int(text) > MAX_REPLICAS:
        replicas.refuse(f"must be a number from 0 to {MAX_REPLICAS}")
    return int(text)


def _machines(service: Value, project: Project) -> tuple[str, ...]:
    """Labels each way to start the project: with one profile, or with those that COMPOSE_PROFILES names."""
    chosen = project.variables.get("COMPOSE_PROFILES")
    ways = [{profile} for each in project.services.values() for profile in _profiles(each)]
    ways += [set(re.findall(r"[^\s,]+", chosen.value))] if chosen else []
    own = _profiles(service)
    starts_in = [way for way in ways or [set()] if not own or "*" in way or way.intersection(own)]
    files = " ".join(file.name for file in project.files)
    return tuple(dict.fromkeys(f"{files} {','.join(sorted(way))}".strip() for way in starts_in))


def _profiles(service: Value) -> list[str]:
    return [revealed(each.text()) for each in service["profiles"].items() if each.text()]
