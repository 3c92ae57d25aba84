"""Checks that whole files make a model: the config must describe the tensors, and none may be missing."""

from collections.abc import Iterator

from msgspec.structs import replace

from doctor.facts.model import FileProblem, Model, Shape
from doctor.models import keys
from doctor.models.consistency import depth
from doctor.models.consistency.expected_parts import ExpectedParts
from doctor.models.consistency.inventory import Inventory, LayerStack, contradicted
from doctor.models.consistency.modules import forms_by_module
from doctor.models.consistency.outer_tensors import OuterTensors
from doctor.models.consistency.packing import packing_against_config
from doctor.models.consistency.scales import missing_scales
from doctor.models.consistency.siblings import Siblings, missing_partners
from doctor.models.consistency.variation import LayerVariation
from doctor.models.consistency.widths import widths_against_config
from doctor.models.quantization_config import QuantizationConfig
from doctor.models.stated import Stated

PACKED_TENSORS = {"gptq": "qweight", "awq": "qweight", "nf4": "absmax", "fp4": "absmax", "int8": "SCB"}


def disagreements(model: Model, shape: Shape, inventory: Inventory) -> Iterator[FileProblem]:
    stated, text = Stated.of(model), inventory.text_stack(len(shape.layers))
    declared = QuantizationConfig(model.config)
    # A model's own code may give the usual keys and names another meaning.
    has_own_code = bool(model.remote_code) and not (model.implementation and model.implementation.known)
    yield from _quantization(model, declared.method)
    if text:
        expected = ExpectedParts(
            text, stated, model.implementation.modules if model.implementation else {}, has_own_code
        )
        yield from _within(text, stated, min(len(shape.layers) or text.depth, text.depth), declared, expected)
        yield from packing_against_config(text, declared)
        if not stated.has_key_like("^no_op$"):  # a layer that does nothing has no tensors
            yield from depth.gaps(text, is_text=True)
    for stack in inventory.stacks:
        if stack is not text and stack.is_transformer:
            section = _section_of(stack, stated)
            expected = ExpectedParts(stack, section, {}, has_own_code)
            found = (*_within(stack, section, stack.depth, declared, expected), *depth.gaps(stack, is_text=False))
            # Only speculative decoding loads the layers that predict extra tokens.
            yield from (replace(each, certain=False) if "mtp" in stack.name else each for each in found)
    if shape.task == "other":
        return
    if text:
        yield from _text_model(text, inventory, stated, shape, has_own_code)
        yield from depth.other_stacks_against_config(inventory, stated)
    elif layers := stated.figure(*keys.LAYERS):
        yield from depth.no_layers(inventory, layers)


def _within(
    stack: LayerStack, stated: Stated, layers: int, declared: QuantizationConfig, expected: ExpectedParts
) -> Iterator[FileProblem]:
    modules, siblings = forms_by_module(stack, layers), Siblings(stack, layers, LayerVariation(stated, layers))
    for forms in modules.values():
        yield from siblings.missing_from(forms)
    found = (
        *missing_partners(stack, modules),
        *missing_scales(stack, modules, declared),
        *expected.missing_everywhere(modules),
        *expected.missing_router(),
    )
    # Several rules may miss the same tensor, and the surest speaks.
    yield from {each.tensor: each for each in sorted(found, key=lambda each: each.certain)}.values()


def _section_of(stack: LayerStack, stated: Stated) -> Stated:
    """Gives what the config says of a tower's layers. Their number of experts may grow with depth."""
    section = (stated.config.get("vision_config") or {}) if depth.VISION.search(stack.name) else {}
    return Stated({key: value for key, value in section.items() if key not in keys.EXPERTS})


def _quantization(model: Model, method: str) -> Iterator[FileProblem]:
    if method in PACKED_TENSORS and not any(PACKED_TENSORS[method] in group.name for group in model.tensors):
        yield contradicted(f"quantization_config declares {method}, but no tensor is stored that way")


def _text_model(
    stack: LayerStack, inventory: Inventory, stated: Stated, shape: Shape, has_own_code: bool
) -> Iterator[FileProblem]:
    outer, count = OuterTensors(inventory, stack, stated), len(shape.layers) or stack.depth
    is_lone_encoder = shape.task == "encoder" and "decoder" not in stack.name
    if layers := stated.figure(*(key for key in keys.LAYERS if not (is_lone_encoder and "decoder" in key))):
        yield from depth.layers_against_config(stack, stated, layers)
    yield from depth.experts_against_config(stack, stated, count)
    yield from outer.against_vocabulary()
    yield from outer.absences(shape)
    hidden = stated.figure(*keys.HIDDEN)
    if hidden is None:
        return
    # Every other width is read beside the hidden size, so one cause is not told three times.
    if problem := next(outer.against_hidden_size(hidden), None):
        yield problem
        return
    for problem in widths_against_config(stack, stated, shape, LayerVariation(stated, count), hidden.value):
        yield replace(problem, certain=False) if has_own_code else problem
