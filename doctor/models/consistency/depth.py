"""How many layers and experts there are, against how many the config states."""

import re
from collections.abc import Iterator

from doctor.facts.model import FileProblem
from doctor.models import keys
from doctor.models.consistency.inventory import LAYER_NUMBER, OTHER_PART, Inventory, LayerStack, absent, contradicted
from doctor.models.headers import spans
from doctor.models.stated import Figure, Stated

PREDICTS_EXTRA_TOKENS = re.compile(r"eh_proj|[eh]norm|shared_head|mtp|nextn")
NUMBERED_EXPERT = re.compile(r"(?:\w+\.)?experts\.(?:expert_)?([0-9]{1,6})\.")
STACKED_EXPERTS = re.compile(r"(\w+\.)?experts\.(gate_up|down)_proj(_blocks)?|block_sparse_moe\.input_linear\.weight")
VISION = re.compile(r"vis(ion|ual)|(^|\.)vit\.")


def gaps(stack: LayerStack, is_text: bool) -> Iterator[FileProblem]:
    """Finds holes in the layers' numbers. A stack beside the text model's may hold only some layers' extras."""
    lost = set(range(stack.depth)).difference(stack.numbers)
    is_one_run = bool(lost) and max(lost) - min(lost) + 1 == len(lost)
    if lost and (is_text or VISION.search(stack.name) or (is_one_run and min(lost) > 0 and len(stack.numbers) > 2)):
        yield absent(f"{stack.name}.{min(lost)}", f"the weights have only layers {spans(set(stack.numbers))}")


def no_layers(inventory: Inventory, layers: Figure) -> Iterator[FileProblem]:
    """Reports weights that have no layers at all. A stack under an unusual name still has numbers in it."""
    numbered = (each for each in inventory.loose if LAYER_NUMBER.search(each.name) and not OTHER_PART.search(each.name))
    if not any(numbered) and all(stack.depth != layers.value for stack in inventory.stacks):
        yield contradicted(f"{layers}, and the weights have no such layer")


def layers_against_config(stack: LayerStack, stated: Stated, layers: Figure) -> Iterator[FileProblem]:
    counts = f"{layers}, and the weights have {stack.depth:,}"
    if stack.depth < layers.value and not _counts_otherwise(stack, stated, layers.value):
        may_loop = "auto_map" in stated.config and layers.value % stack.depth == 0
        yield contradicted(f"{counts}: there is no {stack.name}.{stack.depth}", certain=not may_loop)
    elif stack.depth > layers.value + _extra_layers(stack, stated, layers.value):
        yield contradicted(f"{counts}: the model has no place for {stack.name}.{stack.depth - 1}")


def _counts_otherwise(stack: LayerStack, stated: Stated, count: int) -> bool:
    """Tells whether the config counts each pass through a looped stack, or each half of a layer."""
    kinds = stated.get("layer_types")
    counts_halves = isinstance(kinds, list) and kinds[1::2] == ["mlp"] * stack.depth
    return counts_halves or (count % stack.depth == 0 and stack.depth in stated.numbers_like("layers_per_"))


def _extra_layers(stack: LayerStack, stated: Stated, depth: int) -> int:
    """Counts the layers past the last that only speculative decoding loads, whether or not the config owns to them."""
    marked = [
        number
        for members, numbers in stack.kinds.items()
        if numbers[-1] >= depth and any(PREDICTS_EXTRA_TOKENS.search(member.name) for member in members)
        for number in numbers
    ]
    return max(len(marked), *stated.numbers_like("nextn|mtp.*(layers|modules)"), 0)


def experts_against_config(stack: LayerStack, stated: Stated, depth: int) -> Iterator[FileProblem]:
    experts, stored = stated.figure(*keys.EXPERTS), _experts_by_layer(stack, depth)
    if experts is None or not stored:
        return
    # Where only some layers have too few, their siblings show which experts are missing.
    modalities = len(widths) if isinstance(widths := stated.get("moe_intermediate_size"), list) else 1
    if {experts.value, experts.value * modalities}.isdisjoint(stored.values()):
        layer, count = min(stored.items())
        yield contradicted(f"{experts}, but {stack.name}.{layer} has {count:,} experts")
    dense = stated.figure("first_k_dense_replace")
    decides_alone = stated.get("moe_layer_freq") in (None, 1) and not stated.get("mlp_layer_types")
    if dense and decides_alone and min(stored) != dense.value and stack.numbers[0] == 0:
        yield contradicted(f"{dense}, but the first layer with experts is {stack.name}.{min(stored)}")


def _experts_by_layer(stack: LayerStack, depth: int) -> dict[int, int]:
    counts: dict[int, int] = {}
    for members, layers in stack.kinds_within(depth):
        numbered = {found[1] for member in members if (found := NUMBERED_EXPERT.match(member.name))}
        stacked = (each.shape[0] for each in members if len(each.shape) > 2 and STACKED_EXPERTS.fullmatch(each.name))
        if count := len(numbered) or max(stacked, default=0):
            counts |= dict.fromkeys(layers, count)
    return counts


def other_stacks_against_config(inventory: Inventory, stated: Stated) -> Iterator[FileProblem]:
    """Checks the depth of an encoder or a vision tower. A tower may be cut short or left out, so it only warns."""
    if stated.get("is_encoder_decoder") is True and (layers := stated.figure("encoder_layers", "num_layers")):
        encoders = [stack for stack in inventory.stacks if re.fullmatch(r"(model\.)?encoder\.\w+", stack.name)]
        if len(encoders) == 1:
            yield from layers_against_config(encoders[0], stated, layers)
    vision = stated.config.get("vision_config")
    if isinstance(vision, dict) and (layers := Stated(vision).figure("depth", "num_hidden_layers")):
        depths = [stack.depth for stack in inventory.stacks if VISION.search(stack.name)]
        if inventory.has_text_model_alone:
            yield contradicted("it has a vision_config, and the weights have no vision tower", certain=False)
        elif depths and sum(depths) < layers.value - 1:
            yield contradicted(f"in vision_config, {layers}, and the weights have {max(depths)}", certain=False)
