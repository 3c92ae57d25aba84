"""The pods of KubeRay's kinds: a cluster's own, a job's entrypoint, and Ray Serve's LLM applications."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from doctor.facts.source import Edit
from doctor.workloads.kubernetes.commands import words_of
from doctor.workloads.kubernetes.fields import Field
from doctor.workloads.kubernetes.gpus import gpus_of, wants_accelerator
from doctor.workloads.kubernetes.objects import Object, Objects, embedded
from doctor.workloads.kubernetes.operators import filled, operators
from doctor.workloads.kubernetes.pods import MAIN, Pod, as_env, main_container, with_main, with_shared_memory

SINGLE_CONFIGS = ("llm_config", "prefill_config", "decode_config")
SERVES_AN_LLM = re.compile(r"llm|MODEL_ID", re.I)
IN_CODE = "is an application in Python, whose engine's settings llmdoctor cannot read. Check the engine's own command"


class _Group(NamedTuple):
    name: str
    spec: Field
    max_pods: int


def is_ray_cluster(candidate: Field) -> bool:
    return candidate["headGroupSpec"].is_set


def ray_pods(owner: Object, cluster: Field, objects: Objects) -> Iterator[Pod]:
    head = _Group("head", _as_started(cluster["headGroupSpec"]), 1)
    workers = [_worker_group(group) for group in cluster["workerGroupSpecs"].items()]
    lent = tuple((group.spec, group.max_pods) for group in workers)
    yield Pod(owner=owner, spec=head.spec, role=head.name, workers=lent, runs_ray=True)
    yield from (Pod(owner=owner, spec=group.spec, role=group.name, runs_ray=True) for group in workers)
    if entrypoint := owner.spec["entrypoint"]:
        env = [*main_container(head.spec)["env"].items(), *as_env(embedded(owner.spec["runtimeEnvYAML"])["env_vars"])]
        spec = with_main(head.spec, command=entrypoint.holding(["sh", "-c", entrypoint]), args=None, env=env)
        yield Pod(owner=owner, spec=spec, role="entrypoint", workers=lent, runs_ray=True)
    with_gpus = [group for group in (*workers, head) if wants_accelerator(main_container(group.spec))]
    for application in embedded(owner.spec["serveConfigV2"])["applications"].items():
        for config in _llm_configs(application, bool(with_gpus)):
            yield from _llm_pods(owner, application, config, with_gpus or [head], objects)


def _worker_group(group: Field) -> _Group:
    replicas = max(group["replicas"].whole(1), group["maxReplicas"].whole(0)) * group["numOfHosts"].whole(1)
    return _Group(group["groupName"].text(), _as_started(group), replicas)


def _as_started(group: Field) -> Field:
    """Joins the main container's words into a shell line, as KubeRay does to run them before `ray start`."""
    spec = with_shared_memory(group["template"]["spec"])
    containers = spec["containers"].items()
    if not containers:
        return spec
    words = words_of(containers[MAIN])
    line = " ".join(word.text() for word in words)
    overwrites = str(group["template"]["metadata"]["annotations"]["ray.io/overwrite-container-cmd"].value)
    if "ray start" not in line and overwrites.lower() != "true":  # either makes it leave them as they are
        at = words[-1] if words else containers[MAIN]
        containers[MAIN] = containers[MAIN].with_entries(command=at.holding(["bash", "-c", line or ":"]), args=None)
    return spec.with_entries(containers=containers)


def _llm_configs(application: Field, has_gpus: bool) -> list[Field]:
    arguments = application["args"]
    configs = [*arguments["llm_configs"].items(), *filter(None, (arguments[key] for key in SINGLE_CONFIGS))]
    if not configs and has_gpus and SERVES_AN_LLM.search(str(application.value)):
        application["import_path"].refuse(IN_CODE)
    for config in configs:
        if isinstance(config.value, str):
            config.refuse("names a file, which is not in the manifests. Write its settings in place")
    return configs


def _llm_pods(
    owner: Object, application: Field, config: Field, groups: list[_Group], objects: Objects
) -> Iterator[Pod]:
    """Yields a pod for each group that can hold the model. If none can, the largest shows by how much."""
    settings, card = config["engine_kwargs"], config["accelerator_type"].text()
    needed = math.prod(settings[key].whole(1) for key in operators().ray.shards)
    sized = [
        (group, gpus_of(main_container(group.spec), Pod(owner=owner, spec=group.spec), objects).count)
        for group in groups
    ]
    sized.sort(key=lambda each: -each[0].max_pods * each[1])
    chosen = [(group, each) for group, each in sized if group.max_pods * each >= needed] or sized[:1]
    for group, per_pod in chosen[:1] if card else chosen:
        pods = min(group.max_pods, math.ceil(needed / per_pod)) if per_pod else 1
        pod = _llm_pod(owner, application, config, group, operators().ray.across_pods if pods > 1 else [])
        role = f"{pod.role} on {group.name}" if len(chosen) > 1 and not card else pod.role
        yield replace(pod, role=role, card=card, workers=((group.spec, pods - 1),) if pods > 1 else ())


def _llm_pod(owner: Object, application: Field, config: Field, group: _Group, flags: list[str]) -> Pod:
    loading, settings = config["model_loading_config"], config["engine_kwargs"]
    name, source = loading["model_id"].text(), loading["model_source"] or loading["model_id"]
    if not isinstance(source.value, str) or "://" in source.value:
        source.refuse("names no model on the Hub or in a folder, so its files are out of sight")
    env = main_container(group.spec)["env"].items()
    for each in (application, config):
        env += as_env(each["runtime_env"]["env_vars"])
    command = source.holding([*filled(operators().ray.command, source.value, name), *flags])
    words = [word for key, value in settings.entries().items() for word in _as_words(key, value)]
    spec = with_main(group.spec, command=command, args=settings.holding(words), env=env)
    edit = Edit(settings.source, "Write each flag as a key of `engine_kwargs`, with underscores.")
    return Pod(owner=owner, spec=spec, role=name, edits={"command": edit})


def _as_words(key: str, setting: Field) -> list[Field]:
    """Writes a keyword argument as its flag. Only a switch that is named `enable` may be on unless it is turned off."""
    flag, value = key.replace("_", "-"), setting.value
    if value is None or value is False:
        words = [f"--no-{flag}"] if value is False and flag.startswith("enable-") else []
    elif value is True:
        words = [f"--{flag}"]
    else:
        values = value if isinstance(value, list) else [value]
        words = [f"--{flag}", *(_as_text(each, setting) for each in values)]
    return [setting.holding(word) for word in words]


def _as_text(value: object, setting: Field) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(value)
    except TypeError:
        setting.refuse("holds a value that JSON cannot")
