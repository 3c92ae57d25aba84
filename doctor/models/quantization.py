"""How a checkpoint is quantized: the method that it declares, and the schemes that its tensors are really in."""

import re
from collections.abc import Iterator

from doctor.facts.model import Scheme, StoredQuantization, TensorGroup
from doctor.models.figures import Config, Figures
from doctor.models.quantization_config import BITS_KEYS, BLOCK_KEYS, GROUP_KEYS, QuantizationConfig, QuantSettings

# Some tools keep their settings in a file of their own.
SEPARATE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
PART = re.compile(r"(?P<module>.*?)[._](?P<part>q?weight(_packed)?|blocks|(weight_)?scale(s|_inv)?)")
EXPERT = re.compile(r"\.experts\.")
MICROSCALES = ("U8", "F8_E8M0")  # powers of two, for groups of 32
MICRO_GROUP, NVFP4_GROUP = 32, 16


def stored_quantization(config: Config, tensors: tuple[TensorGroup, ...]) -> StoredQuantization | None:
    declared = QuantizationConfig(config)
    if not (raw := declared.raw):
        return None
    if raw.get("load_in_4bit"):
        return StoredQuantization(
            method=declared.method, bits=4, double_quant=bool(raw.get("bnb_4bit_use_double_quant"))
        )
    if raw.get("load_in_8bit"):
        return StoredQuantization(method=declared.method, bits=8)
    first = declared.groups[0].weights if declared.groups else None
    settings = QuantSettings(raw, first or {})
    return StoredQuantization(
        method=declared.method,
        bits=settings.number(*BITS_KEYS) or None,
        group_size=settings.number(*GROUP_KEYS) or None,
        block_size=settings.number(*BLOCK_KEYS) or None,
        symmetric=settings.is_symmetric,
        schemes=_schemes(_declared_formats(declared), tensors),
        cache=_cache(raw),
    )


def _declared_formats(declared: QuantizationConfig) -> dict[str, str | None]:
    """Gives each format of weights, with that of the activations that they meet."""
    formats = {_format(group.weights): _format(group.activations) for group in declared.groups}
    if named := re.search("nvfp4|mxfp[48]|fp8|int[48]", str(declared.raw.get("quant_algo")).lower()):
        formats.setdefault(named[0], None)
    return {weights: activations for weights, activations in formats.items() if weights}


def _format(section: Config | None) -> str | None:
    arguments = Figures(section or {})
    bits, group = arguments.number("num_bits"), arguments.number("group_size")
    if not bits:
        return None
    if arguments.get("type") != "float":
        return f"int{bits}"
    if group == MICRO_GROUP:
        return f"mxfp{bits}"
    return "nvfp4" if (bits, group) == (4, NVFP4_GROUP) else f"fp{bits}"


def _cache(raw: Config) -> str | None:
    named = raw.get("kv_cache_scheme") or raw.get("kv_cache_quant_algo")
    name = _format(named) if isinstance(named, dict) else str(named).lower()
    return {"fp8": "fp8", "fp4": "nvfp4", "nvfp4": "nvfp4"}.get(name or "")


def _schemes(declared: dict[str, str | None], tensors: tuple[TensorGroup, ...]) -> tuple[Scheme, ...]:
    """Lists the formats that the tensors are in. A declared one that is not seen counts only if none is seen."""
    integers = next((name for name in declared if name.startswith("int")), None)
    seen = dict.fromkeys((weights or integers, is_expert) for weights, is_expert in _formats_in(tensors))
    found = [(weights, is_expert) for weights, is_expert in seen if weights] or [(name, False) for name in declared]
    return tuple(Scheme(weights, declared.get(weights), is_expert) for weights, is_expert in sorted(found))


def undeclared_formats(tensors: tuple[TensorGroup, ...]) -> list[str]:
    """Names the formats that tensors with scales are in, whatever the config says."""
    return sorted({weights or "packed integers" for weights, _ in _formats_in(tensors)})


def _formats_in(tensors: tuple[TensorGroup, ...]) -> Iterator[tuple[str | None, bool]]:
    """Yields the format of each module that has scales, and whether it is an expert's. None is packed integers."""
    parts = [
        (found["module"], "scale" in found["part"], group) for group in tensors if (found := PART.fullmatch(group.name))
    ]
    scales: dict[str, list[TensorGroup]] = {}
    for module, is_scale, group in parts:
        if is_scale:
            scales.setdefault(module, []).append(group)
    for module, is_scale, values in parts:
        if not is_scale and values.dtype.startswith(("F8", "U8", "I8", "I32")):
            layers = set(values.layers)
            if scale := next(
                (each for each in scales.get(module, ()) if not layers or layers & set(each.layers)), None
            ):
                yield _format_of(values, scale), bool(EXPERT.search(values.name))


def _format_of(values: TensorGroup, scale: TensorGroup) -> str | None:
    if values.dtype == "I32":
        return None
    if values.dtype.startswith("F8"):
        return "mxfp8" if scale.dtype in MICROSCALES and scale.elements * MICRO_GROUP == values.elements else "fp8"
    if scale.dtype in MICROSCALES:
        return "mxfp4"
    if scale.dtype.startswith("F8"):
        return "nvfp4"
    return "int8" if values.dtype == "I8" and values.shape[1:] and scale.elements <= values.shape[0] else None
