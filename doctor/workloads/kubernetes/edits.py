"""Where a manifest says each thing that a fix may change, and how to change it there."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

from doctor.facts.source import Edit, Source, Topic
from doctor.workloads.kubernetes.fields import Field
from doctor.workloads.kubernetes.gpus import Gpus
from doctor.workloads.kubernetes.pods import Pod
from doctor.workloads.kubernetes.variables import Variables

ADD_SHM = (
    "Add the volume `{name: shm, emptyDir: {medium: Memory, sizeLimit: {gib}Gi}}`,"
    " and mount it with `{name: shm, mountPath: /dev/shm}`."
)
ADD_VARIABLE = 'Add `- name: {name}` with `value: "{value}"` under `env`.'
FLAG = re.compile(r"--?[A-Za-z][\w-]*")


def container_edits(
    container: Field, pod: Pod, gpus: Gpus, selector: Field | None, shm: Field | None
) -> dict[Topic, Edit]:
    limits, requests = container["resources"]["limits"], container["resources"]["requests"]
    both = " and `resources.requests`" if requests[gpus.resource].is_set else ""
    more_gpus = f"Set `resources.limits`{both} to `{gpus.resource}: {{count}}`."
    shm_size = shm["emptyDir"]["sizeLimit"] if shm else container["volumeMounts"]
    edits: dict[Topic, Edit] = {
        "command": Edit((container["args"] or container["command"]).source),
        "variable": Edit(container["env"].source, ADD_VARIABLE),
        "image": Edit(container["image"].source),
        "gpus": Edit((gpus.at or limits).source, more_gpus if gpus.resource else "Set the claim's `count: {count}`."),
        "cards": Edit((selector or pod.spec["nodeSelector"]).source, "Select nodes that have another card."),
        "memory": Edit(limits["memory"].source, "Set `resources.limits` to `memory: {gib}Gi`."),
        "shm": Edit(shm_size.source, "Set the volume's `sizeLimit: {gib}Gi`." if shm else ADD_SHM),
    }
    return {**edits, **pod.edits}


def flag_sources(
    command: Sequence[str], words: Sequence[Field], files: Mapping[str, Field], variables: Variables
) -> dict[str, Source]:
    """Finds each flag among a container's words, its files and its variables, or the variable that gives its value."""
    sources = _in_config_files(command, files)
    places = [*reversed(words), *files.values(), *variables.written.values()]  # of two uses, the last counts
    texts = [place for place in places if isinstance(place.value, str)]
    following = {id(word): after.text() for word, after in pairwise(words)}
    for flag in (found[0] for word in command if (found := FLAG.match(word))):
        use = re.compile(rf"""(?<![\w-]){flag}(?![\w-])[=\s"']*(?:\$[({{]?(\w+))?""")
        for place in texts:
            if use.search(place.value) and (found := use.search(f"{place.value} {following.get(id(place), '')}")):
                variable = variables.edits.get(found[1])
                sources[flag] = variable.source if variable else _line_of(use, place)
                break
    return sources


def _in_config_files(command: Sequence[str], files: Mapping[str, Field]) -> dict[str, Source]:
    """Finds the flags in the files of `flag: value` lines that a command names."""
    sources: dict[str, Source] = {}
    for path, text in files.items():
        if any(word.endswith(path) for word in command):
            keys = ((number, re.match(r"\s*([\w-]+):", line)) for number, line in list(text.written_lines())[1:])
            sources |= {f"--{key[1]}": Source(text.file, number) for number, key in keys if key}
    return sources


def _line_of(use: re.Pattern[str], place: Field) -> Source:
    if FLAG.fullmatch(place.value.partition("=")[0]):
        return place.source
    lines = (number for number, line in place.written_lines() if use.search(line) and not line.lstrip().startswith("#"))
    return Source(place.file, next(lines, place.line))
