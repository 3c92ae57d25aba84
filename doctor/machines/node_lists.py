"""The machines in the output of `kubectl get nodes -o json`, as far as their labels describe them."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from doctor.data import table
from doctor.errors import UsageError
from doctor.facts.base import MIB, Fact, release
from doctor.facts.machine import UNNAMED_CARD, Cpu, Machine, NvidiaDriver, Ram
from doctor.facts.source import Source
from doctor.machines.cards import is_card
from doctor.machines.host import Host
from doctor.machines.what_if import MAX_GPUS, what_if_machine, with_driver
from doctor.target import ARCHITECTURES
from doctor.workloads.kubernetes.fields import quantity_of
from doctor.workloads.kubernetes.gpus import RESOURCE
from doctor.workloads.kubernetes.nodes import NodeLabels, card_of
from doctor.workloads.kubernetes.scheduling import Taint

KINDS = ("List", "NodeList", "Node")
SMALLEST_WHOLE_CARD = 0.85  # a label that states less of a card's memory is of a virtual share of it

# A thousand nodes have a few kinds of card.
_what_if, _is_card = functools.cache(what_if_machine), functools.cache(is_card)


class _Metadata(Fact, frozen=True):
    name: str
    labels: dict[str, str] = {}


class _Spec(Fact, frozen=True):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class _Condition(Fact, frozen=True):
    type: str
    status: str


class _Status(Fact, frozen=True, rename="camel"):
    allocatable: dict[str, str | int] = {}
    conditions: tuple[_Condition, ...] = ()
    node_info: dict[str, Any] = {}


class _Node(Fact, frozen=True):
    metadata: _Metadata
    kind: str = "Node"
    spec: _Spec = _Spec()
    status: _Status = _Status()


def listed_nodes(document: Mapping[str, Any], file: str) -> list[Host]:
    try:
        nodes = msgspec.convert(document.get("items", [document]), list[_Node])
    except msgspec.ValidationError as error:
        raise UsageError(f"{file} is not what `kubectl get nodes -o json` writes: {error}.") from error
    if other := next((node.kind for node in nodes if node.kind != "Node"), None):
        raise UsageError(f"{file} lists a {other}, where --machine takes nodes. Deploy files go to --file.")
    return [_host(node, Source(file, 0)) for node in nodes]


def _host(node: _Node, source: Source) -> Host:
    labels, name = node.metadata.labels, node.metadata.name
    amounts = {resource: int(quantity_of(str(amount)) or 0) for resource, amount in node.status.allocatable.items()}
    offered = {resource: count for resource, count in amounts.items() if RESOURCE.fullmatch(resource) and count}
    arch = str(node.status.node_info.get("architecture") or labels.get("kubernetes.io/arch") or "amd64")
    bare = Machine(
        origin="what-if",
        os="linux",
        cpu=Cpu(arch=ARCHITECTURES.get(arch, arch), name=""),
        ram=Ram(total_bytes=amounts.get("memory", 0), available_bytes=amounts.get("memory", 0)),
    )
    resources = {resource: _with_gpus(bare, labels, resource, count) for resource, count in offered.items()}
    has_gpus = bool(offered) or _card(labels, "") != UNNAMED_CARD
    without_any = _with_gpus(bare, labels, "", 0) if has_gpus else bare
    is_ready = all(each.status == "True" for each in node.status.conditions if each.type == "Ready")
    return Host(
        name=name,
        source=source,
        machine=max(resources.values(), key=lambda each: each.gpus[0].total_bytes, default=without_any),
        labels={**labels, "metadata.name": name},
        taints=node.spec.taints,
        resources=resources,
        is_cordoned=node.spec.unschedulable or not is_ready,
        has_no_gpus=not has_gpus,
    )


def _with_gpus(bare: Machine, labels: Mapping[str, str], resource: str, offered: int) -> Machine:
    """Gives what a pod can have of that resource. A card that is shared is offered several times, and counts once."""
    known = table("node_labels", NodeLabels)
    sharers = _number(labels, known.sharers) or 1
    present = None if _profile(labels, resource) else _number(labels, known.count)
    count = min(offered, present or math.ceil(offered / sharers), MAX_GPUS)
    named = _what_if(f"{max(count, 1)}x{_card(labels, resource)}", None)
    total, labelled = named.gpus[0].total_bytes, (_number(labels, known.mib) or 0) * MIB
    if 0 < labelled < total * SMALLEST_WHOLE_CARD:
        total = labelled
    if any(labels.get(name) == "mps" for name in known.sharing):  # which divides the memory among the sharers
        total //= sharers
    withheld = {} if offered else {"ordinal": None, "error": "the device plugin does not offer it"}
    gpus = tuple(replace(gpu, total_bytes=total, free_bytes=total, **withheld) for gpu in named.gpus)
    driver = _driver(labels, named) if named.nvidia.has_libcuda else named.nvidia
    return replace(bare, gpus=gpus, nvidia=driver, amd=named.amd, assumptions=named.assumptions)


def _card(labels: Mapping[str, str], resource: str) -> str:
    """Gives it as --gpu takes it."""
    known = table("node_labels", NodeLabels)
    mib = _number(labels, known.mib)
    product = next((labels[name] for name in known.card if name in labels), "")
    instance = next((labels[name].lower() for name in known.instance_type if name in labels), "")
    of_instance = next((card for card, types in known.instances.items() if instance in types), "")
    major, minor = (labels.get(f"nvidia.com/gpu.compute.{part}") for part in ("major", "minor"))
    names = filter(None, (card_of(product, mib, known), mib and f"{mib}MiB:sm{major}.{minor}", of_instance))
    profile = _profile(labels, resource)
    return next(filter(_is_card, (f"{name}:{profile}" if profile else str(name) for name in names)), UNNAMED_CARD)


def _profile(labels: Mapping[str, str], resource: str) -> str:
    found, partitions = RESOURCE.fullmatch(resource), table("node_labels", NodeLabels).partition
    return (found and found["profile"]) or next((labels[name] for name in partitions if name in labels), "")


def _number(labels: Mapping[str, str], names: list[str]) -> int | None:
    return next((int(labels[name]) for name in names if labels.get(name, "").isdecimal()), None)


def _driver(labels: Mapping[str, str], machine: Machine) -> NvidiaDriver:
    """Reads the labels of NVIDIA's GPU Feature Discovery, whose `runtime` is the newest CUDA that the driver runs."""

    def version(name: str, *parts: str) -> str:
        older = ".".join(filter(None, (labels.get(f"nvidia.com/cuda.{name}.{part}") for part in parts)))
        return labels.get(f"nvidia.com/cuda.{name}-version.full") or older

    stated, cuda = version("driver", "major", "minor", "rev"), release(version("runtime", "major", "minor"))
    try:
        driver = with_driver(machine, stated or None).nvidia
    except UsageError:
        driver = machine.nvidia
    return replace(driver, cuda=(cuda[0], cuda[1])) if len(cuda) > 1 else driver
