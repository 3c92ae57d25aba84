"""The modules within a stack's layers, each with the sets of parts that it is found with."""

import re
from collections import defaultdict
from typing import NamedTuple

from doctor.models.consistency.inventory import LayerStack, Member
from doctor.models.headers import FLOATS

EXPERT_NUMBER = re.compile(r"(?<=experts\.)(expert_)?[0-9]+")
BETWEEN_PARTS = re.compile(r"(?<!\.weight)\.")  # bitsandbytes keeps its scales under the weight's name
# Buffers that loaders make themselves, and what a quantizer writes only for the layers that it calibrated.
OPTIONAL = re.compile(
    r"\.(\w*inv_freq|rotary_emb|masked_bias|num_batches_tracked|_extra_state|g_idx|weight_format|\w+_quantizer"
    r"|([qkv]|kv|prob|input|input_global|output|activation|pre_quant)_(scale|zero_point)|[kv]_bias)\b"
)

Parts = frozenset[str]


class Place(NamedTuple):
    layers: list[int]
    path: str  # of a module within each of those layers, with a dot at its end


Forms = dict[Parts, list[Place]]


def forms_by_module(stack: LayerStack, depth: int) -> dict[str, Forms]:
    """Groups each module's places by the parts it has there. Layers past `depth` predict extra tokens, so differ."""
    found: dict[str, Forms] = defaultdict(lambda: defaultdict(list))
    for members, layers in stack.kinds_within(depth):
        for path, parts in sorted(_tree(members).items()):
            found[EXPERT_NUMBER.sub("*", path)][frozenset(parts)].append(Place(layers, path))
    return found


def _tree(members: frozenset[Member]) -> dict[str, set[str]]:
    """Marks a quantized tensor with its type, so that a module left in 16 bits is not compared with it."""
    tree: dict[str, set[str]] = defaultdict(set)
    for member in members:
        if not OPTIONAL.search(f".{member.name}"):
            *modules, tensor = BETWEEN_PARTS.split(member.name)
            path = ""
            for module in modules:
                tree[path].add(module)
                path += f"{module}."
            tree[path].add(tensor if member.dtype in FLOATS else f"{tensor}:{member.dtype}")
    return tree


def without_dtypes(parts: Parts) -> set[str]:
    return {part.partition(":")[0] for part in parts}


def count(places: list[Place]) -> int:
    return sum(len(place.layers) for place in places)


def layers_of(places: list[Place]) -> set[int]:
    return {layer for place in places for layer in place.layers}
