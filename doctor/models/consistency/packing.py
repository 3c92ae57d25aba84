"""The shapes of quantized tensors and their scales, against the bits, groups and blocks that the config declares."""

import math
from collections import defaultdict
from collections.abc import Iterator

from doctor.facts.model import FileProblem
from doctor.models.consistency.inventory import LayerStack, Member, contradicted
from doctor.models.headers import BITS
from doctor.models.quantization_config import QuantizationConfig, QuantSettings

Module = dict[str, Member]  # by the last part of each name

WORD_BITS = 32
WORD_METHODS = ("gptq", "awq", "auto-round")
WORD_FORMATS = ("gemm", "gptq", "gptq_v2")  # the others, such as AWQ's gemv, are laid out for one kernel


def packing_against_config(stack: LayerStack, declared: QuantizationConfig) -> Iterator[FileProblem]:
    """Reports a module that is not packed as declared. A few only warn, as a model's own loader may expect them."""
    packings = declared.alternatives()
    judged = [(module, layers, _fits(module, declared, packings)) for module, layers in _modules(stack)]
    if odd := [(module, layers) for module, layers, fits in judged if fits is False]:
        agreeing = sum(len(layers) for _, layers, fits in judged if fits)
        module, layers = odd[0]
        path = stack.name_of(layers[0], min(module.values()).name.rpartition(".")[0])
        shapes = ", ".join(f"{part} {list(each.shape)}" for part, each in module.items() if len(each.shape) > 1)
        allowed = " or ".join(dict.fromkeys(filter(None, map(_described, packings)))) or "without blocks"
        detail = f"quantization_config declares {declared.method} {allowed}, but {path} has {shapes}"
        yield contradicted(detail + _stored_as(module), certain=sum(len(layers) for _, layers in odd) > agreeing)


def _modules(stack: LayerStack) -> Iterator[tuple[Module, list[int]]]:
    for members, layers in stack.kinds.items():
        modules: dict[str, Module] = defaultdict(dict)
        for member in sorted(members):
            path, _, part = member.name.rpartition(".")
            modules[path][part] = member
        yield from ((module, layers) for module in modules.values() if len(module) > 1)


def _fits(module: Module, declared: QuantizationConfig, packings: list[QuantSettings]) -> bool | None:
    """Tells whether a module is packed as declared. Gives None for one that is plain, or in an unknown layout."""
    method = declared.method
    if method in ("fp8", "compressed-tensors"):
        return False if _is_in_words(module) else _scales_fit(module, method, packings)
    form = declared.settings.get("checkpoint_format", "format", "version") or "gemm"
    if not (method in WORD_METHODS and str(form).lower() in WORD_FORMATS and _is_in_words(module)):
        return None
    # AWQ's settings may lie in the file that is otherwise GPTQ's, and AutoRound writes either layout.
    names_layout = method == "awq" or (method == "gptq" and "w_bit" not in declared.raw)
    is_as_named = not names_layout or _layout(module) == method
    return is_as_named and any(_words_fit(module, each) for each in packings)


def _scales_fit(module: Module, method: str, packings: list[QuantSettings]) -> bool | None:
    if not (scale := module.get("weight_scale_inv") or module.get("weight_scale") or module.get("scale")):
        return None
    if method == "compressed-tensors" and _are_matrices(module, "weight_packed", "weight_scale"):
        return any(_groups_fit(module["weight_packed"], scale, each) for each in packings)
    if _are_matrices(module, "weight") and module["weight"].dtype.startswith("F8") and scale.dtype != "U8":
        return any(_blocks_fit(module["weight"], scale, each) for each in packings)
    return None


def _are_matrices(module: Module, *parts: str) -> bool:
    return all(part in module and len(module[part].shape) == 2 and all(module[part].shape) for part in parts)


def _is_in_words(module: Module) -> bool:
    return _are_matrices(module, "qweight", "scales") and module["qweight"].dtype == "I32"


def _layout(module: Module) -> str:
    """Tells GPTQ, which packs inputs into words, from AWQ, which packs outputs. Both have scales for each output."""
    return "gptq" if module["qweight"].shape[1] == module["scales"].shape[1] else "awq"


def _word_bits(module: Module) -> int | None:
    """Works out the bits of a weight. Zero points are packed along the outputs in both layouts."""
    packed = "qweight" if _layout(module) == "awq" else "qzeros"
    if not _are_matrices(module, packed) or module[packed].dtype != "I32":
        return None
    return round(module[packed].shape[1] * WORD_BITS / module["scales"].shape[1])


def _word_inputs(module: Module, bits: int) -> int:
    rows = module["qweight"].shape[0]
    return rows if _layout(module) == "awq" else rows * WORD_BITS // bits


def _words_fit(module: Module, packing: QuantSettings) -> bool:
    if packing.bits is None:
        return True
    has_those_bits = _word_bits(module) in (None, packing.bits)
    return has_those_bits and _divides(_word_inputs(module, packing.bits), packing, module["scales"].shape[0])


def _groups_fit(weight: Member, scale: Member, packing: QuantSettings) -> bool:
    if packing.bits is None or weight.dtype not in BITS:
        return True
    return _divides(weight.shape[1] * BITS[weight.dtype] // packing.bits, packing, scale.shape[1])


def _divides(inputs: int, packing: QuantSettings, groups: int) -> bool:
    if packing.is_ungrouped:
        return groups == 1
    return packing.group is None or groups in (inputs // packing.group, math.ceil(inputs / packing.group))


def _blocks_fit(weight: Member, scale: Member, packing: QuantSettings) -> bool:
    is_grid = len(scale.shape) == 2
    if packing.block is None:
        return bool(packing.group and not packing.is_ungrouped) or not is_grid or scale.shape[1] == 1
    rows, columns = (math.ceil(side / block) for side, block in zip(weight.shape, packing.block, strict=True))
    # A matrix that was quantized shard by shard, as MiMo's are, has a partial block at the end of each.
    return is_grid and scale.shape[1] == columns and rows <= scale.shape[0] < 2 * rows


def _described(packing: QuantSettings) -> str:
    bits = f"in {packing.bits} bits" if packing.bits else ""
    if packing.block:
        return f"{bits} with blocks of {list(packing.block)}".strip()
    if packing.is_ungrouped:
        return f"{bits} without groups".strip()
    return f"{bits} with groups of {packing.group}".strip() if packing.group else bits


def _stored_as(module: Module) -> str:
    if not (_is_in_words(module) and (bits := _word_bits(module))):
        return ""
    groups = module["scales"].shape[0]
    group = _word_inputs(module, bits) // groups if groups > 1 else 0
    return f", which is {_layout(module)} in {bits} bits " + (f"with groups of {group}" if group else "without groups")
