"""Finds the scales, zero points and quantized weights that every layer lacks alike."""

import re
from collections.abc import Iterator

from doctor.facts.model import FileProblem
from doctor.models.consistency.inventory import LayerStack, absent
from doctor.models.consistency.modules import Forms, Parts, without_dtypes
from doctor.models.quantization_config import QuantizationConfig

QUANTIZED = re.compile(r"(qweight|weight(?:_packed)?|\w+_proj(?:_blocks)?):(?:F8|[IU]8|I32)")
# What each method calls the scales of a tensor named `weight`. Other methods may keep them anywhere.
SCALES = {
    **dict.fromkeys(("compressed-tensors", "modelopt", "fbgemm_fp8", "mxfp4", "fp8"), "weight_scale"),
    **dict.fromkeys(("gptq", "awq", "auto-round"), "scales"),
    **dict.fromkeys(("nf4", "fp4"), "weight.absmax"),
    "int8": "SCB",
}
NVFP4 = {"weight:U8", "weight_scale:F8_E4M3"}  # whose scales have a scale of their own
ANY_SCALE = re.compile(r"(?<!global_)scales?(_inv)?$|\.absmax|SCB")
WEIGHT_OF = {
    "qzeros": "qweight",
    "weight_shape": "weight_packed",
    "weight_scale": "weight",
    "weight_scale_inv": "weight",
}


def missing_scales(stack: LayerStack, modules: dict[str, Forms], declared: QuantizationConfig) -> Iterator[FileProblem]:
    """Gives one problem for each kind of part, since a converter that drops one drops it from every module."""
    found: dict[str, FileProblem] = {}
    for forms in modules.values():
        for parts, places in forms.items():
            if declared.method in SCALES and not any(parts < other for other in forms):
                for part, certain in _missing_parts(parts, declared):
                    name = stack.name_of(places[0].layers[0], places[0].path + part)
                    found.setdefault(part, absent(name, f"{declared.method} stores it, and no layer has it", certain))
    yield from found.values()


def _missing_weights(names: set[str]) -> Iterator[str]:
    if names.isdisjoint(WEIGHT_OF.values()):
        yield from [weight for part, weight in WEIGHT_OF.items() if part in names][:1]
    for stem in sorted(name.removesuffix("_scales") for name in names if name.endswith("_proj_scales")):
        if names.isdisjoint((stem, f"{stem}_blocks")):
            yield f"{stem}_blocks"


def _missing_parts(parts: Parts, declared: QuantizationConfig) -> Iterator[tuple[str, bool]]:
    names = without_dtypes(parts)
    yield from ((weight, True) for weight in _missing_weights(names))
    if declared.method == "modelopt" and parts >= NVFP4 and "weight_scale_2" not in names:
        yield "weight_scale_2", True
    usual_scale = "weight_scale_inv" if declared.raw.get("weight_block_size") else SCALES[declared.method]
    for weight in sorted(found[1] for part in parts if (found := QUANTIZED.match(part))):
        stem = weight.removesuffix("_blocks") if "_proj" in weight else ""  # stacked experts share one module
        if not any(name.startswith(stem) and ANY_SCALE.search(name) for name in names):
            yield f"{stem}_scales" if stem else usual_scale, True
        yield from _missing_zeros(weight, names, declared)


def _missing_zeros(weight: str, names: set[str], declared: QuantizationConfig) -> Iterator[tuple[str, bool]]:
    if weight not in ("qweight", "weight_packed") or any("zero" in name for name in names):
        return
    is_awq = declared.method == "awq"
    if all(
        each.get("zero_point") is not False if is_awq else not each.is_symmetric for each in declared.alternatives()
    ):
        yield "qzeros" if weight == "qweight" else "weight_zero_point", True
    elif declared.method == "gptq":  # it writes them even when symmetric, and only some kernels ignore them
        yield "qzeros", False
