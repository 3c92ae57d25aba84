"""A checkpoint's tensors, sorted into stacks of numbered layers, and the problems that they can have."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from doctor.facts.model import FileProblem
from doctor.models.headers import Tensor

LAYER_NUMBER = re.compile(r"\.([0-9]{1,4})\.")
LAYER_LISTS = ("layers", "layer", "blocks", "block", ".h")
OTHER_PART = re.compile(
    r"vis(ion|ual)|image|video|audio|speech|(^|[._])(vit|vq\w*|mtp|talker|codec|qformer|q_former|perceiver)([._]|$)"
    r"|projector|connector|resampler"
)


class Member(NamedTuple):
    """A tensor, by its name within a layer."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int


class LayerStack:
    """A list of numbered layers. Those with the same tensors are kept as one kind, so a large model costs no more."""

    def __init__(self, name: str, layers: dict[int, list[Member]]) -> None:
        self.name, self.numbers = name, sorted(layers)
        self.kinds: dict[frozenset[Member], list[int]] = defaultdict(list)
        for number in self.numbers:
            self.kinds[frozenset(layers[number])].append(number)
        # Each distinct tensor, with the first layer that has it.
        self.members = {member: numbers[0] for kind, numbers in reversed(self.kinds.items()) for member in kind}

    @property
    def depth(self) -> int:
        return self.numbers[-1] + 1

    @functools.cached_property
    def bytes(self) -> int:
        return sum(member.bytes * len(layers) for members, layers in self.kinds.items() for member in members)

    @functools.cached_property
    def is_transformer(self) -> bool:
        """Tells whether the layers mix tokens. Other lists, such as a codec's convolutions, follow no rule."""
        return any(re.search("att(n|ention)|mixer", member.name, re.I) for member in self.members)

    def kinds_within(self, depth: int) -> Iterator[tuple[frozenset[Member], list[int]]]:
        for members, numbers in self.kinds.items():
            if layers := [number for number in numbers if number < depth]:
                yield members, layers

    def name_of(self, layer: int, member: str) -> str:
        return f"{self.name}.{layer}.{member}"


class Inventory:
    def __init__(self, tensors: Iterable[Tensor], embeds: bool = False) -> None:
        self.embeds = embeds  # a sentence-transformers model needs no head, whatever class its config names
        self.loose: list[Tensor] = []  # embeddings, heads and the like
        numbered: dict[str, dict[int, list[Member]]] = defaultdict(lambda: defaultdict(list))
        member = functools.cache(Member)  # most layers repeat the one before
        for tensor in tensors:
            stack, *rest = LAYER_NUMBER.split(tensor.name, 1)
            if rest and (stack.endswith(LAYER_LISTS) or stack == "h"):
                numbered[stack][int(rest[0])].append(member(rest[1], tensor.dtype, tensor.shape, tensor.bytes))
            else:
                self.loose.append(tensor)
        self.stacks = [LayerStack(name, layers) for name, layers in numbered.items()]

    @property
    def has_text_model_alone(self) -> bool:
        return len(self.stacks) == 1 and not any(OTHER_PART.search(tensor.name) for tensor in self.loose)

    def text_stack(self, depth: int) -> LayerStack | None:
        """Finds the layers that the config's main figures describe: the decoder's, where there is an encoder too."""
        stacks = [stack for stack in self.stacks if not OTHER_PART.search(stack.name)]
        decoders = [stack for stack in stacks if re.search(r"(^|\.)(decoder|language_model)\.", stack.name)]
        return max(decoders or stacks, key=lambda stack: (stack.depth == depth, stack.bytes), default=None)


def absent(tensor: str, why: str, certain: bool = True) -> FileProblem:
    return FileProblem("", "incomplete", why, tensor=tensor, certain=certain)


def contradicted(detail: str, certain: bool = True) -> FileProblem:
    return FileProblem("config.json", "contradicted", detail, certain=certain)
