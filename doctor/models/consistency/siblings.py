"""Each module against the same module in the other layers: what they have and it lacks is missing."""

import re
from collections.abc import Iterator

from doctor.facts.base import counted
from doctor.facts.model import FileProblem
from doctor.models.consistency.findings import absent
from doctor.models.consistency.inventory import Stack
from doctor.models.consistency.modules import Forms, Parts, Place, count, layers_of, unmarked
from doctor.models.consistency.variation import Variation

SCALE = re.compile(r"(\w+_proj_|weight_)?scales?(_inv)?|weight\.\w+|SCB")
WEIGHT = re.compile(r"q?weight(_packed)?|\w+_proj_blocks")
# No design drops only these from a module, in however many layers.
INDISPENSABLE = re.compile(rf"(q|o|up|down|gate_up)_proj|w2|experts|{WEIGHT.pattern}|{SCALE.pattern}")
# No design drops these from its first or its last layer alone.
USUAL = re.compile(
    r"(k|v|qkv|out|gate|in|c|(q|kv)_[ab])_proj\w*|\w+_layernorm|[qk]_norm|\w*(LayerN|layer_n)orm\w*|ln_[12]|bias|qzeros"
    r"|gate|router|shared_experts?|w[1-3io]|fc[12]|dense\w*|query\w*|key|value|[qkvo]|c_attn|c_fc|mlp|self_attn|[0-9]+"
    r"|(x|dt)_proj|A_log|D|dt_bias|conv1d|sinks|e_score_correction_bias|(attn|attention|ffn)_norm|w(k|kv|[qo]_[ab])"
)
# The embedding is already normalised, and there is no earlier layer's state to mix in.
NOT_IN_THE_FIRST_LAYER = {"attn_norm", "router_states_scale", "v_lora"}


class Siblings:
    def __init__(self, stack: Stack, depth: int, variation: Variation) -> None:
        self._stack, self._depth, self._variation = stack, depth, variation

    def missing_from(self, forms: Forms) -> Iterator[FileProblem]:
        for parts, places in forms.items():
            if fuller := [other for other in forms if parts < other]:
                usual = max(fuller, key=lambda other: (count(forms[other]) > 1, -len(other), count(forms[other])))
                yield from self._judged(parts, sorted(unmarked(usual - parts)), places, forms[usual])

    def _judged(
        self, parts: Parts, lacked: list[str], places: list[Place], others: list[Place]
    ) -> Iterator[FileProblem]:
        lacking, having = layers_of(places), layers_of(others)
        if self._needs_none_of(lacked, parts, lacking):
            return
        if all(INDISPENSABLE.fullmatch(part) for part in lacked) or self._lacks_experts(lacked, places):
            yield self._problem(lacked, places, others, certain=True)
        elif not self._variation.explains(lacking, having, places[0].path + lacked[0]):
            is_rare = count(places) * 2 <= count(others)
            is_alone = len(lacking) == 1 or (is_rare and bool(lacking & having))
            is_inner = is_rare and 0 < min(lacking) < self._depth - 1
            is_usual = any(USUAL.fullmatch(part) or INDISPENSABLE.fullmatch(part) for part in lacked)
            certain = is_alone and (is_inner or is_usual)
            if certain or is_rare:
                yield self._problem(lacked, places, others, certain)

    def _needs_none_of(self, lacked: list[str], parts: Parts, lacking: set[int]) -> bool:
        is_unquantized = "weight" in parts and all(re.search("scale|zero", part) for part in lacked)
        has_no_hole = all(part.isdigit() for part in lacked) and parts == {str(each) for each in range(len(parts))}
        is_smaller = has_no_hole and not self._variation.experts_are_counted
        return is_unquantized or is_smaller or (lacking == {0} and NOT_IN_THE_FIRST_LAYER.issuperset(lacked))

    def _lacks_experts(self, lacked: list[str], places: list[Place]) -> bool:
        is_list = places[0].path.endswith("experts.") and all(part.isdigit() for part in lacked)
        return is_list and self._variation.experts_are_counted

    def _problem(self, lacked: list[str], places: list[Place], others: list[Place], certain: bool) -> FileProblem:
        first = min(places)
        more = len(lacked) * count(places) - 1
        why = f"{counted(count(others), 'sibling has', 'siblings have')} it"
        name = self._stack.name_of(first.layers[0], self._a_tensor_in(first.path + lacked[0]))
        return absent(name, f"{why}, and {more:,} more like it are missing" if more else why, certain)

    def _a_tensor_in(self, module: str) -> str:
        """Names the module's one tensor, if the other layers show that it has only one."""
        names = {each.name for members in self._stack.kinds for each in members if each.name.startswith(f"{module}.")}
        return names.pop() if len(names) == 1 else module
