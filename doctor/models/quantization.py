"""How a checkpoint is quantized: the method that it declares, and the schemes that its tensors are really in."""

import re
from collections.abc import Iterator

from doctor.facts.model import Scheme, StoredQuantization, TensorGroup
from doctor.models.figures import BadConfig, Config, Figures, text_section

# Some tools keep their settings in a file of their own.
SEPARATE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
PART = re.compile(r"(?P<module>.*?)[._](?P<part>q?weight(_packed)?|blocks|(weight_)?scale(s|_inv)?)")
EXPERT = re.compile(r"\.experts\.")
MICROSCALES = ("U8", "F8_E8M0")  # powers of two, for groups of 32
MICRO_GROUP, NVFP4_GROUP = 32, 16


def declared_quantization(config: Config) -> Config:
    declared = Figures(config, text_section(config)).get("quantization_config", "compression_config") or {}
    if not isinstance(declared, dict):
        raise BadConfig(f"quantization_config is {declared!r}, where an object belongs")
    inner = declared.get("quantization")  # as ModelOpt's own file nests it
    return inner | declared if isinstance(inner, dict) else declared


def stored_quantization(config: Config, tensors: tuple[TensorGroup, ...]) -> StoredQuantization | None:
    if not (declared := declared_quantization(config)):
        return None
    if declared.get("load_in_4bit"):
        kind, double = str(declared.get("bnb_4bit_quant_type", "fp4")), bool(declared.get("bnb_4bit_use_double_quant"))
        return StoredQuantization(method=kind, bits=4, double_quant=double)
    if declared.get("load_in_8bit"):
        return StoredQuantization(method="int8", bits=8)
    groups = _config_groups(declared)
    first = groups[0].get("weights") if groups else None
    figures = Figures(declared, first if isinstance(first, dict) else {})
    return StoredQuantization(
        method=_method(figures),
        bits=figures.number("bits", "w_bit", "num_bits") or None,
        group_size=figures.number("group_size", "q_group_size") or None,
        block_size=figures.number("weight_block_size", "block_structure") or None,
        symmetric=figures.get("sym", "symmetric") is not False,
        schemes=_schemes(_declared_formats(figures, groups), tensors),
        cache=_cache(figures),
    )


def _method(figures: Figures) -> str:
    method = str(figures.get("quant_method") or "").lower()
    is_modelopt = method.startswith("modelopt") or (not method and figures.get("quant_algo"))
    return "modelopt" if is_modelopt else method or "undeclared"


def _config_groups(declared: Config) -> list[Figures]:
    groups = declared.get("config_groups")
    return [Figures(group) for group in groups.values() if isinstance(group, dict)] if isinstance(groups, dict) else []


def _declared_formats(figures: Figures, groups: list[Figures]) -> dict[str, str | None]:
    """Gives each format of weights, with that of the activations that they meet."""
    formats = {_format(group.section("weights")): _format(group.section("input_activations")) for group in groups}
    if named := re.search("nvfp4|mxfp[48]|fp8|int[48]", str(figures.get("quant_algo")).lower()):
        formats.setdefault(named[0], None)
    return {weights: activations for weights, activations in formats.items() if weights}


def _format(arguments: Figures) -> str | None:
    bits, group = arguments.number("num_bits"), arguments.number("group_size")
    if not bits:
        return None
    if arguments.get("type") != "float":
        return f"int{bits}"
    return "nvfp4" if (bits, group) == (4, NVFP4_GROUP) else f"{'mx' if group == MICRO_GROUP else ''}fp{bits}"


def _cache(figures: Figures) -> str | None:
    named = figures.get("kv_cache_scheme") or figures.get("kv_cache_quant_algo")
    name = _format(Figures(named)) if isinstance(named, dict) else str(named).lower()
    return {"fp8": "fp8", "fp4": "nvfp4", "nvfp4": "nvfp4"}.get(name or "")


def _schemes(declared: dict[str, str | None], tensors: tuple[TensorGroup, ...]) -> tuple[Scheme, ...]:
    """The tensors win. A format that is declared and not seen in them counts only if none is seen."""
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
