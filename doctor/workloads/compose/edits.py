"""Where a service says each thing that a fix may change, and how Compose spells the change."""

from doctor.facts.source import Definition, Edit, Topic
from doctor.workloads.compose.options import gpu_requests, memory_limit
from doctor.workloads.compose.service import Service
from doctor.workloads.compose.values import Value
from doctor.workloads.declared import flag_sources

RESERVE = (
    "Reserve GPUs for the service: under `deploy.resources.reservations.devices`, add an entry with `driver: nvidia`,"
    " `count: {count}` and `capabilities: [gpu]`."
)


def definition_of(service: Service, name: str) -> Definition:
    fields = service.fields
    flags = flag_sources(service.script.lines(), service.variables) if service.script else {}
    for value in (fields["entrypoint"], fields["command"]):
        flags |= flag_sources(value.written(), {**service.variables, **value.origin.variables})
    memory = memory_limit(fields)
    edits: dict[Topic, Edit] = {
        "command": Edit((fields["command"] or fields["entrypoint"] or fields).source),
        "variable": Edit(fields["environment"].source, "Set `{name}` to `{value}` under `environment`."),
        "image": Edit((fields["build"] or fields["image"]).source),
        "gpus": _gpus(fields),
        "memory": Edit(memory.source, f"Set `{memory.label}: {{gib}}g`."),
        "shm": _shm(fields),
    }
    variables = {name: Edit(variable.source) for name, variable in service.variables.items() if variable.source}
    return Definition(
        name=name,
        form="compose",
        source=fields.source,
        edits=edits,
        flags=flags,
        variables=variables,
        not_checked=tuple(service.not_checked),
    )


def _gpus(fields: Value) -> Edit:
    if not (requests := gpu_requests(fields)):
        named = [each for each in fields["devices"].items() if "/gpu=" in each.field("source").text()]
        return Edit(named[0].source, "List {count} GPUs under `devices`.") if named else Edit(fields.source, RESERVE)
    request = requests[-1]
    place = "`gpus`" if request.label == "gpus" else "`deploy.resources.reservations.devices`"
    if isinstance(request.value, str):
        return Edit(request.source)
    if request["device_ids"]:
        return Edit(request["device_ids"].source, f"List {{count}} GPUs in `device_ids`, under {place}.")
    return Edit(request["count"].source, f"Set `count: {{count}}` under {place}.")


def _shm(fields: Value) -> Edit:
    mounts = (*fields["volumes"].items(), *fields["tmpfs"].items())
    if mount := next((each for each in mounts if each.field("target").text().startswith("/dev/shm")), None):
        return Edit(mount.source, "Give the tmpfs at /dev/shm a size of {gib}g.")
    return Edit(fields["shm_size"].source, "Set `shm_size: {gib}g` on the service, or `ipc: host`.")
