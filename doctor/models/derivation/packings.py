"""Which modules a declared quantization covers, and how it packs their numbers."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from doctor.models.derivation.names import EVERY_LINEAR, Modules
from doctor.models.derivation.underivable import Underivable
from doctor.models.figures import Config
from doctor.models.quantization import MICRO_GROUP, NVFP4_GROUP, declared_quantization
from doctor.models.stated import Stated

LOADER_EXCEPTIONS = ("modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules")
QUANTIZER_EXCEPTIONS = ("ignore", "exclude_modules")


class Packing(NamedTuple):
    layout: Literal["words", "packed", "bytes", "microscaled", "nibbles", "bitsandbytes"]
    bits: int
    group: int = 0  # inputs that share a scale, or 0 for all of them
    is_float: bool = False


FP8, MXFP8 = Packing("bytes", 8, is_float=True), Packing("microscaled", 8, MICRO_GROUP, is_float=True)
NVFP4, MXFP4 = Packing("nibbles", 4, NVFP4_GROUP, is_float=True), Packing("nibbles", 4, MICRO_GROUP, is_float=True)


class Rule(NamedTuple):
    patterns: list[str]
    packing: Packing | None  # None leaves the modules as they are


class Unplaced(NamedTuple):
    """A pattern that names no derived module, with the packing that it would give to those that it may mean."""

    pattern: str
    modules: frozenset[str]
    packing: Packing | None


class Packings(NamedTuple):
    by_module: dict[str, Packing | None]
    unplaced: list[Unplaced]


def packings(config: Config, quantizable: Iterable[str], experts: int) -> Packings:
    """The first rule that names a module decides it."""
    found = Packings({}, [])
    if not (declared := declared_quantization(config)):
        return found
    rules = list(_rules(declared, config))
    modules = Modules(quantizable, (pattern for rule in rules for pattern in rule.patterns), experts)
    for patterns, packing in rules:
        named, unplaced = modules.find(patterns)
        found.by_module.update(dict.fromkeys(named.difference(found.by_module), packing))
        found.unplaced.extend(
            Unplaced(pattern, meant.difference(found.by_module), packing) for pattern, meant in unplaced.items()
        )
    return found


def _rules(declared: Config, config: Config) -> Iterator[Rule]:
    layers, groups = _objects(declared.get("quantized_layers")), _objects(declared.get("config_groups"))
    # An FP8 checkpoint of which some layers were quantized again. What that quantizer passed over is still FP8.
    is_requantized = bool(layers) and declared.get("quant_method") == "fp8"
    for key in LOADER_EXCEPTIONS if is_requantized else LOADER_EXCEPTIONS + QUANTIZER_EXCEPTIONS:
        yield Rule(_texts(declared.get(key)), None)
    if layers:
        yield from _gathered((name, _of_algorithm(each)) for name, each in layers.items())
        if is_requantized:
            yield from _of_whole_model(declared, config, _block_fp8(declared))
    elif groups:
        for group in sorted(groups.values(), key=lambda group: group.get("targets") == [EVERY_LINEAR]):
            if isinstance(weights := group.get("weights"), dict):
                yield Rule(_texts(group.get("targets")) or [EVERY_LINEAR], _of_weights(weights))
    elif declared.get("quant_method") == "mxfp4":
        yield Rule(["experts"], MXFP4)
    else:
        usual = _of_method(declared)
        yield from _gathered(_overrides(declared, usual))
        yield from _of_whole_model(declared, config, usual)


def _of_whole_model(declared: Config, config: Config, usual: Packing) -> Iterator[Rule]:
    if Stated(config).get("expert_dtype") == "fp4":
        yield Rule(["experts"], MXFP4)
    yield Rule([EVERY_LINEAR, *(["lm_head"] if declared.get("lm_head") is True else [])], usual)


def _overrides(declared: Config, usual: Packing) -> Iterator[tuple[str, Packing | None]]:
    """GPTQModel's are regular expressions, with `-:` before those to leave alone. AutoRound's are names."""

    def packing(own: Config) -> Packing | None:
        bits, group = Stated(own).number("bits") or usual.bits, Stated(own).number("group_size") or usual.group
        return usual._replace(bits=bits, group=group) if bits < 16 else None

    for pattern, own in _objects(declared.get("dynamic")).items():
        yield f"re:{pattern.removeprefix('+:').removeprefix('-:')}", None if pattern.startswith("-:") else packing(own)
    for name, own in _objects(declared.get("extra_config")).items():
        yield f"re:{name}" if ".*" in name or "\\" in name else name, packing(own)


def _gathered(listed: Iterable[tuple[str, Packing | None]]) -> Iterator[Rule]:
    together: dict[Packing | None, list[str]] = {}
    for pattern, packing in listed:
        together.setdefault(packing, []).append(pattern)
    return (Rule(patterns, packing) for packing, patterns in together.items())


def _objects(value: Any) -> dict[str, Config]:
    return {name: each for name, each in value.items() if isinstance(each, dict)} if isinstance(value, dict) else {}


def _texts(value: Any) -> list[str]:
    return [each for each in value if each and isinstance(each, str)] if isinstance(value, list) else []


def _of_weights(weights: Config) -> Packing:
    bits, group = Stated(weights).number("num_bits") or 8, Stated(weights).number("group_size")
    if weights.get("type") != "float":
        return Packing("packed", bits, group)
    if (bits, group) == (MXFP8.bits, MXFP8.group):
        return MXFP8
    return Packing("nibbles" if bits < 8 else "bytes", bits, group, is_float=True)


def _of_algorithm(declared: Config) -> Packing:
    algorithm = str(declared.get("quant_algo")).upper()
    if "FP4" in algorithm:
        return MXFP4 if "MXFP4" in algorithm else NVFP4
    if algorithm.startswith(("W4", "INT4")):
        return Packing("packed", 4, Stated(declared).number("group_size"))
    if "8" in algorithm:
        return MXFP8 if "MXFP8" in algorithm else FP8
    raise Underivable(f"the layout of {algorithm[:40]} is not known")


def _of_method(declared: Config) -> Packing:
    method, number = str(declared.get("quant_method")).lower(), Stated(declared).number
    if declared.get("quant_algo"):
        return _of_algorithm(declared)
    if declared.get("load_in_4bit"):
        return Packing("bitsandbytes", 4, 64)
    if declared.get("load_in_8bit"):
        return Packing("bytes", 8)
    if "fp8" in method:
        return MXFP8 if method == "mxfp8" else _block_fp8(declared)
    if bits := number("bits", "w_bit"):
        return Packing("words", bits, number("group_size", "q_group_size"))
    raise Underivable(f"the layout of its quantization, {method[:40]}, is not known")


def _block_fp8(declared: Config) -> Packing:
    return FP8._replace(group=128 if declared.get("weight_block_size") else 0)
