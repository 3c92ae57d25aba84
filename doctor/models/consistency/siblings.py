"""Finds what a module lacks, by the same module in the other layers and by the parts beside it."""

import re
from collections.abc import Iterator

from doctor.facts.base import counted
from doctor.facts.model import FileProblem
from doctor.models.consistency.inventory import LayerStack, absent
from doctor.models.consistency.modules import Forms, Parts, Place, count, layers_of, without_dtypes
from doctor.models.consistency.variation import LayerVariation

SCALE = re.compile(r"(\w+_proj_|weight_)?scales?(_inv)?|weight\.\w+|SCB")
WEIGHT = re.compile(r"q?weight(_packed)?|\w+_proj_blocks")
# No design drops only these from a module, in however many layers.
REQUIRED = re.compile(rf"(q|o|up|down|gate_up)_proj|w2|experts|{WEIGHT.pattern}|{SCALE.pattern}")
# No design drops these from its first or its last layer alone.
USUAL = re.compile(
    r"(k|v|qkv|out|gate|in|c|(q|kv)_[ab])_proj\w*|\w+_layernorm|[qk]_norm|\w*(LayerN|layer_n)orm\w*|ln_[12]|bias|qzeros"
    r"|gate|router|shared_experts?|w[1-3io]|fc[12]|dense\w*|query\w*|key|value|[qkvo]|c_attn|c_fc|mlp|self_attn|[0-9]+"
    r"|(x|dt)_proj|A_log|D|dt_bias|conv1d|sinks|e_score_correction_bias|(attn|attention|ffn)_norm|w(k|kv|[qo]_[ab])"
)
# The embedding is already normalised, and there is no earlier layer's state to mix in.
NOT_IN_THE_FIRST_LAYER = {"attn_norm", "router_states_scale", "v_lora"}
GATED_BLOCK = {"gate_proj", "up_proj", "down_proj"}
NUMBERED_BLOCK = {"w1", "w2", "w3"}
ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}


class Siblings:
    def __init__(self, stack: LayerStack, depth: int, variation: LayerVariation) -> None:
        self._stack, self._depth, self._variation = stack, depth, variation

    def missing_from(self, forms: Forms) -> Iterator[FileProblem]:
        for parts, places in forms.items():
            if fuller := [other for other in forms if parts < other]:
                usual = max(fuller, key=lambda other: (count(forms[other]) > 1, -len(other), count(forms[other])))
                yield from self._judged(parts, sorted(without_dtypes(usual - parts)), places, forms[usual])

    def _judged(
        self, parts: Parts, missing: list[str], places: list[Place], others: list[Place]
    ) -> Iterator[FileProblem]:
        lacking, having = layers_of(places), layers_of(others)
        if self._needs_none_of(missing, parts, lacking):
            return
        if all(REQUIRED.fullmatch(part) for part in missing) or self._lacks_experts(missing, places):
            yield self._problem(missing, places, others, certain=True)
        elif not self._variation.explains(lacking, having, places[0].path + missing[0]):
            is_rare = count(places) * 2 <= count(others)
            is_alone = len(lacking) == 1 or (is_rare and bool(lacking & having))
            is_inner = is_rare and 0 < min(lacking) < self._depth - 1
            is_usual = any(USUAL.fullmatch(part) or REQUIRED.fullmatch(part) for part in missing)
            certain = is_alone and (is_inner or is_usual)
            if certain or is_rare:
                yield self._problem(missing, places, others, certain)

    def _needs_none_of(self, missing: list[str], parts: Parts, lacking: set[int]) -> bool:
        is_unquantized = "weight" in parts and all(re.search("scale|zero", part) for part in missing)
        has_no_hole = all(part.isdigit() for part in missing) and parts == {str(each) for each in range(len(parts))}
        is_smaller = has_no_hole and not self._variation.experts_are_counted
        return is_unquantized or is_smaller or (lacking == {0} and NOT_IN_THE_FIRST_LAYER.issuperset(missing))

    def _lacks_experts(self, missing: list[str], places: list[Place]) -> bool:
        is_list = places[0].path.endswith("experts.") and all(part.isdigit() for part in missing)
        return is_list and self._variation.experts_are_counted

    def _problem(self, missing: list[str], places: list[Place], others: list[Place], certain: bool) -> FileProblem:
        first = min(places)
        more = len(missing) * count(places) - 1
        why = f"{counted(count(others), 'sibling has', 'siblings have')} it"
        name = self._stack.name_of(first.layers[0], self._a_tensor_in(first.path + missing[0]))
        return absent(name, f"{why}, and {more:,} more like it are missing" if more else why, certain)

    def _a_tensor_in(self, module: str) -> str:
        """Names the module's one tensor, if the other layers show that it has only one."""
        names = {each.name for each in self._stack.members if each.name.startswith(f"{module}.")}
        return names.pop() if len(names) == 1 else module


def missing_partners(stack: LayerStack, modules: dict[str, Forms]) -> Iterator[FileProblem]:
    """Finds parts without which those beside them are of no use, where no sibling of the same kind shows the lack."""
    every_form = {parts for forms in modules.values() for parts in forms if len(parts) < len(ATTENTION) * 2}
    for forms in modules.values():
        for parts, places in forms.items():
            if any(parts < other for other in forms):
                continue
            missing = _missing_projection(parts, every_form)
            if not missing and count(places) == 1:
                missing = _missing_weight_or_scale(parts, every_form)
            if missing:
                name = stack.name_of(places[0].layers[0], places[0].path + missing)
                yield absent(name, f"{' and '.join(sorted(without_dtypes(parts)))} cannot work without it")


def _missing_projection(parts: Parts, every_form: set[Parts]) -> str | None:
    """Names the projection that a block lacks. A gate or values may be absent by design, so need more evidence."""
    is_gated = "gate_proj" in parts or any(form == GATED_BLOCK for form in every_form)
    if parts < GATED_BLOCK and len(parts) == 2 and is_gated:
        return min(GATED_BLOCK - parts)
    if parts < NUMBERED_BLOCK and len(parts) == 2 and "w3" in parts:
        return min(NUMBERED_BLOCK - parts)
    if parts < ATTENTION and len(parts) == 3 and "v_proj" in parts:
        return min(ATTENTION - parts)
    return None


def _missing_weight_or_scale(parts: Parts, every_form: set[Parts]) -> str | None:
    """Names the scale that a quantized weight lacks, or the reverse, as the other modules of that format show."""
    if "weight" in parts or not all(WEIGHT.fullmatch(part) or SCALE.fullmatch(part) for part in without_dtypes(parts)):
        return None
    fuller = sorted(
        sorted(without_dtypes(form - parts)) for form in every_form if len(form - parts) == 1 and parts < form
    )
    needed = next((kind for kind in (WEIGHT, SCALE) if not any(map(kind.fullmatch, without_dtypes(parts)))), None)
    return next((part for (part,) in fuller if needed and needed.fullmatch(part)), None)
