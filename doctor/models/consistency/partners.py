"""Parts that are of no use without another. This finds what a layer with no siblings lacks, or what all layers do."""

from collections.abc import Iterator

from doctor.facts.model import FileProblem
from doctor.models.consistency.findings import absent
from doctor.models.consistency.inventory import Stack
from doctor.models.consistency.modules import Forms, Parts, count, unmarked
from doctor.models.consistency.siblings import SCALE, WEIGHT

GATED_BLOCK = {"gate_proj", "up_proj", "down_proj"}
NUMBERED_BLOCK = {"w1", "w2", "w3"}
ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}


def missing_partners(stack: Stack, modules: dict[str, Forms]) -> Iterator[FileProblem]:
    """A module with several forms is left to the comparison with its siblings, unless they are of another kind."""
    every_form = {parts for forms in modules.values() for parts in forms if len(parts) < len(ATTENTION) * 2}
    for forms in modules.values():
        for parts, places in forms.items():
            if any(parts < other for other in forms):
                continue
            lacked = _lacked_projection(parts, every_form)
            if not lacked and count(places) == 1:
                lacked = _lacked_in_storage(parts, every_form)
            if lacked:
                name = stack.name_of(places[0].layers[0], places[0].path + lacked)
                yield absent(name, f"{' and '.join(sorted(unmarked(parts)))} cannot work without it")


def _lacked_projection(parts: Parts, every_form: set[Parts]) -> str | None:
    """Some blocks have no gate, and some attention takes its keys for values, so those need more evidence."""
    is_gated = "gate_proj" in parts or any(form == GATED_BLOCK for form in every_form)
    if parts < GATED_BLOCK and len(parts) == 2 and is_gated:
        return min(GATED_BLOCK - parts)
    if parts < NUMBERED_BLOCK and len(parts) == 2 and "w3" in parts:
        return min(NUMBERED_BLOCK - parts)
    if parts < ATTENTION and len(parts) == 3 and "v_proj" in parts:
        return min(ATTENTION - parts)
    return None


def _lacked_in_storage(parts: Parts, every_form: set[Parts]) -> str | None:
    """A quantized weight needs its scale, and a scale its weight, as the other modules of that format show."""
    if "weight" in parts or not all(WEIGHT.fullmatch(part) or SCALE.fullmatch(part) for part in unmarked(parts)):
        return None
    fuller = sorted(sorted(unmarked(form - parts)) for form in every_form if len(form - parts) == 1 and parts < form)
    has_weight = any(WEIGHT.fullmatch(part) for part in unmarked(parts))
    has_scale = any(SCALE.fullmatch(part) for part in unmarked(parts))
    needed = WEIGHT if not has_weight else None if has_scale else SCALE
    return next((part for (part,) in fuller if needed and needed.fullmatch(part)), None)
