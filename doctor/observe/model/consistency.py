"""Whole files can still belong to different checkpoints. Each function yields what does not agree."""

from collections.abc import Iterator

from doctor.facts import Model, Shape, TensorGroup

PACKED_TENSORS = {"gptq": "qweight", "awq": "qweight", "nf4": "absmax", "fp4": "absmax", "int8": "SCB"}


def config_against_tensors(model: Model, shape: Shape) -> Iterator[str]:
    tensors, method = model.tensors, model.quantization.method if model.quantization else ""
    if method in PACKED_TENSORS and not any(PACKED_TENSORS[method] in group.name for group in tensors):
        yield f"it declares {method}, but no tensor is stored that way"
    if shape.task == "causal":
        yield from _depth(model, shape)
        yield from _widths(tensors, shape)


def _depth(model: Model, shape: Shape) -> Iterator[str]:
    stored_layers = {layer for group in model.tensors for layer in group.layers}
    if stored_layers and max(stored_layers) + 1 < len(shape.layers) and not model.remote_code:
        yield f"it has {len(shape.layers)} layers, and the weights have {max(stored_layers) + 1}"


def _widths(tensors: tuple[TensorGroup, ...], shape: Shape) -> Iterator[str]:
    widths = {group.shape for group in tensors if group.name.endswith(".input_layernorm.weight")}
    if widths and shape.hidden and (shape.hidden,) not in widths:
        yield f"its hidden size is {shape.hidden}, and the weights' is {min(widths)[-1]}"
    rows = [group.shape[0] for group in tensors if group.name == "model.embed_tokens.weight" and len(group.shape) == 2]
    if rows and rows[0] < shape.vocab:
        yield f"its vocabulary has {shape.vocab:,} tokens, and the weights have {rows[0]:,}"


def adapter_against_base(adapter: tuple[TensorGroup, ...], base: tuple[TensorGroup, ...]) -> Iterator[str]:
    """Loaders skip the tensors that match nothing, and then serve the base model."""
    modules = {group.name.split(".")[-2] for group in base if "." in group.name}
    targets = {group.name.partition(".lora_A")[0].split(".")[-1] for group in adapter if ".lora_A" in group.name}
    # Engines fuse some projections, so one match is enough.
    if base and targets and not targets & modules:
        yield f"it adapts {', '.join(sorted(targets))}, and the base model has no such layer"
