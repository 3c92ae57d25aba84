"""Finds what every layer lacks alike, by the architecture's source or else by the parts beside it."""

import re
from collections import defaultdict
from collections.abc import Iterator

from doctor.facts.model import FileProblem
from doctor.models.consistency.inventory import OTHER_PART, LayerStack, absent
from doctor.models.consistency.modules import OPTIONAL, Forms, count, without_dtypes
from doctor.models.stated import Stated
from doctor.software.installed.torch_modules import Members

EXPERTS = re.compile(r"((?:\w+\.)*?)(?:experts\.|(?<=moe\.)input_linear\.)")
ROUTER = re.compile(r"rout|gating|(^|\.)(moe_)?gate(\.|_weight|$)")
LINEAR_OR_NORM = re.compile(r"(proj|norm|dense|fc|query|key|value|c_attn|ln_)\w*\.$", re.I)
KEYS = re.compile(r"(^|_)q?k(v|ey)?($|_(?!.*norm))")
VALUES = re.compile(r"(^|_)k?v(alue)?($|_(?!.*norm))")
GATES = {frozenset({"up_proj", "down_proj"}): "gate_proj", frozenset({"w1", "w2"}): "w3"}
Expectation = tuple[str, str, bool]  # a part, the reason to expect it, and whether that is certain


class ExpectedParts:
    def __init__(self, stack: LayerStack, stated: Stated, classes: dict[str, Members], has_own_code: bool) -> None:
        self._stack, self._stated, self._classes, self._is_usual = stack, stated, classes, not has_own_code

    def missing_everywhere(self, modules: dict[str, Forms]) -> Iterator[FileProblem]:
        nearby = _parts_nearby(modules)
        for module, forms in modules.items():
            for parts, places in forms.items():
                if not module and count(places) == 1:
                    continue  # the lone layer of a draft model has no first norm
                layers, path = places[0]
                for part, why, certain in self._missing_parts(without_dtypes(parts), path):
                    if part not in nearby[module]:
                        name = self._stack.name_of(layers[0], path + part)
                        yield absent(name, f"{why}, and no layer has it", certain)
                        break

    def missing_router(self) -> Iterator[FileProblem]:
        members = self._stack.members.items()
        if any(len(member.shape) > 1 and ROUTER.search(member.name) for member, _ in members):
            return
        if blocks := [(layer, found[1]) for member, layer in members if (found := EXPERTS.match(member.name))]:
            layer, path = min(blocks)
            name = self._stack.name_of(layer, f"{path}gate")
            yield absent(name, "no layer has a router for its experts", self._is_usual)

    def _missing_parts(self, parts: set[str], path: str) -> Iterator[Expectation]:
        if parts == {"bias"} and LINEAR_OR_NORM.search(path):
            yield "weight", "a bias needs a weight", self._is_usual
        if parts <= {"weight", "bias"}:
            return
        fitting = {name: members for name, members in self._classes.items() if parts <= members.keys()}
        yield from self._required_by_class(fitting, parts, path)
        if parts == {"gate"} and path.endswith("moe."):
            yield "experts", "a router needs experts", self._is_usual
        if {"q_proj", "v_proj"} <= parts and not any(map(KEYS.search, parts)):
            yield "k_proj", "attention needs keys beside its queries and values", self._is_usual
        if {"q_proj", "k_proj"} <= parts and self._needs_values(parts):
            yield "v_proj", "attention needs values beside its queries and keys", self._is_usual
        if not fitting and (gate := GATES.get(frozenset(parts))):
            yield from self._required_gate(gate, parts, path)

    def _required_by_class(self, fitting: dict[str, Members], parts: set[str], path: str) -> Iterator[Expectation]:
        lacks = {name: _needed(members) - parts for name, members in fitting.items()}
        # Of a module that transformers renames, one part does not tell which class it is.
        is_named = not path or "experts." in path or any(path.split(".")[-2] in each for each in self._classes.values())
        if lacks and all(lacks.values()) and (is_named or len(parts) > 1):
            nearest = min(lacks, key=lambda name: (len(lacks[name]), bool(OTHER_PART.search(name.lower()))))
            yield from ((part, f"transformers' {nearest} needs it", True) for part in sorted(lacks[nearest]))

    def _required_gate(self, gate: str, parts: set[str], path: str) -> Iterator[Expectation]:
        if "experts." in path and any(members.get("gate_up_proj") for members in self._classes.values()):
            yield gate, "transformers gates these experts", True
        elif self._stated.get("hidden_act") in ("silu", "swiglu") and self._has_no_fused_gate(path, parts):
            yield gate, f"a block with {self._stated.get('hidden_act')} is usually gated", False

    def _needs_values(self, parts: set[str]) -> bool:
        """Tells whether values are missing. Gemma 4 may take its keys for values, but not in its sliding layers."""
        takes_keys = self._stated.has_key_like("k_eq_v") and "sliding" not in str(self._stated.get("layer_types"))
        return not takes_keys and not any(map(VALUES.search, parts))

    def _has_no_fused_gate(self, path: str, parts: set[str]) -> bool:
        """Tells that no matrix holds the gate too, which would be twice the size of the one that leads back."""
        sizes = [max(each.bytes for each in self._stack.members if each.name.startswith(path + part)) for part in parts]
        return max(sizes) < 2 * min(sizes)


def _needed(members: Members) -> set[str]:
    return {name for name, has_weights in members.items() if has_weights and not OPTIONAL.search(f".{name}")}


def _parts_nearby(modules: dict[str, Forms]) -> dict[str, set[str]]:
    """Gives each module's parts with its parent's and children's, since transformers moves some as it loads them."""
    own = {module: set().union(*map(without_dtypes, forms)) for module, forms in modules.items()}
    nearby: dict[str, set[str]] = defaultdict(set)
    for module, parts in own.items():
        parent = re.sub(r"[^.]*\.$", "", module)
        nearby[module] |= parts | own.get(parent, set())
        nearby[parent] |= parts
    return nearby
