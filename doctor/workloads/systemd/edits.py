"""Where a unit says each thing that a fix may change, and how it spells the change."""

from collections.abc import Mapping

from doctor.facts.source import Definition, Edit, Source, Topic
from doctor.workloads.declared import ScriptFile, Variable, flag_sources
from doctor.workloads.systemd.unit import Setting, Unit


def definition_of(
    unit: Unit, start: Setting, script: ScriptFile | None, variables: Mapping[str, Variable], in_container: bool
) -> Definition:
    edits: dict[Topic, Edit] = {"command": Edit(start.source)}
    if start.section == "Container":
        edits |= _of_quadlet(unit, start.source)
    else:
        edits |= _of_run_command(start) if in_container else _of_service(unit, start.source)
    return Definition(
        name=unit.name.rpartition(".")[0] or unit.name,
        form="systemd",
        source=start.source,
        edits=edits,
        flags=flag_sources([*(script.lines() if script else ()), *start.lines], variables),
        not_checked=tuple(sorted(unit.notes)),
        variables={name: Edit(each.source) for name, each in variables.items() if each.source},
    )


def _of_service(unit: Unit, start: Source) -> dict[Topic, Edit]:
    limit = unit.last("Service", "MemoryMax") or unit.last("Service", "MemoryLimit")
    return {
        "variable": Edit(start, 'Add `Environment="{name}={value}"` under [Service].'),
        "memory": Edit(limit.source if limit else start, "Set `MemoryMax={gib}G` under [Service]."),
    }


def _of_run_command(start: Setting) -> dict[Topic, Edit]:
    flags = flag_sources(start.lines, {})

    def edit(flag: str, value: str) -> Edit:
        return Edit(flags.get(flag, start.source), f"In ExecStart=, give the container `{flag} {value}`.")

    return {
        "variable": edit("--env", "{name}={value}"),
        "gpus": edit("--gpus", "{count}"),
        "memory": edit("--memory", "{gib}g"),
        "shm": edit("--shm-size", "{gib}g"),
    }


def _of_quadlet(unit: Unit, start: Source) -> dict[Topic, Edit]:
    def edit(key: str, value: str) -> Edit:
        setting = unit.last("Container", key)
        return Edit(setting.source if setting else start, f"Set `{key}={value}` under [Container]." if value else "")

    return {
        "image": edit("Image", ""),
        "variable": edit("Environment", "{name}={value}"),
        "gpus": edit("AddDevice", "nvidia.com/gpu=all"),
        "memory": edit("Memory", "{gib}g"),
        "shm": edit("ShmSize", "{gib}g"),
    }
