"""Which modules a declared quantization covers, and how it packs their numbers."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from doctor.models.derivation.names import EVERY_LINEAR, Modules
from doctor.models.figures import Config, Underivable
from doctor.models.quantization import MICRO_GROUP, NVFP4_GROUP
from doctor.models.quantization_config import QuantizationConfig, QuantSettings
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
ByModule = dict[str, Packing | None]


class Rule(NamedTuple):
    patterns: list[str]
    packing: Packing | None  # None leaves the modules as they are


class UnmatchedPattern(NamedTuple):
    """A pattern that names no derived module, with the packing that it would give to those that it may mean."""

    pattern: str
    modules: frozenset[str]
    packing: Packing | None


def packings(config: Config, quantizable: Iterable[str], experts: int) -> tuple[ByModule, list[UnmatchedPattern]]:
    """Gives each module's packing, and the patterns that name none. The first rule that names a module decides it."""
    if not (declared := QuantizationConfig(config)).raw:
        return {}, []
    rules = list(_rules(declared, config))
    modules = Modules(quantizable, (pattern for rule in rules for pattern in rule.patterns), experts)
    decided: ByModule = {}
    unmatched = []
    for patterns, packing in rules:
        named, unclear = modules.find(patterns)
        decided |= dict.fromkeys(named.difference(decided), packing)
        unmatched += [UnmatchedPattern(each, meant.difference(decided), packing) for each, meant in unclear.items()]
    return decided, unmatched


def _rules(declared: QuantizationConfig, config: Config) -> Iterator[Rule]:
    method = declared.raw.get("quant_method")
    # An FP8 checkpoint of which some layers were quantized again. What that quantizer passed over is still FP8.
    is_requantized = bool(declared.by_layer) and method == "fp8"
    for key in LOADER_EXCEPTIONS if is_requantized else LOADER_EXCEPTIONS + QUANTIZER_EXCEPTIONS:
        yield Rule(declared.modules_under(key), None)
    if declared.by_layer:
        yield from _gathered((name, _of_algorithm(QuantSettings(each))) for name, each in declared.by_layer.items())
        if is_requantized:
            yield from _of_whole_model(declared.raw, config, _block_fp8(declared.settings))
    elif declared.groups:
        for targets, weights, _ in sorted(declared.groups, key=lambda group: group.targets == [EVERY_LINEAR]):
            if weights is not None:
                yield Rule(targets or [EVERY_LINEAR], _of_weights(QuantSettings(weights)))
    elif method == "mxfp4":
        yield Rule(["experts"], MXFP4)
    else:
        usual = _of_method(declared.settings)
        yield from _gathered(_overrides(declared, usual))
        yield from _of_whole_model(declared.raw, config, usual)


def _of_whole_model(declared: Config, config: Config, usual: Packing) -> Iterator[Rule]:
    if Stated(config).get("expert_dtype") == "fp4":
        yield Rule(["experts"], MXFP4)
    yield Rule([EVERY_LINEAR, *(["lm_head"] if declared.get("lm_head") is True else [])], usual)


def _overrides(declared: QuantizationConfig, usual: Packing) -> Iterator[tuple[str, Packing | None]]:
    def packing(section: Config) -> Packing | None:
        own = QuantSettings(section)
        changed = usual._replace(bits=own.bits or usual.bits, group=own.group or usual.group)
        return changed if changed.bits < 16 else None

    for pattern, own in declared.by_pattern.items():
        yield f"re:{pattern.removeprefix('+:').removeprefix('-:')}", None if pattern.startswith("-:") else packing(own)
    for name, own in declared.by_name.items():
        yield f"re:{name}" if ".*" in name or "\\" in name else name, packing(own)


def _gathered(listed: Iterable[tuple[str, Packing | None]]) -> Iterator[Rule]:
    together: dict[Packing | None, list[str]] = {}
    for pattern, packing in listed:
        together.setdefault(packing, []).append(pattern)
    return (Rule(patterns, packing) for packing, patterns in together.items())


def _of_weights(weights: QuantSettings) -> Packing:
    bits, group = weights.bits or 8, weights.group or 0
    if not weights.is_float:
        return Packing("packed", bits, group)
    if (bits, group) == (MXFP8.bits, MXFP8.group):
        return MXFP8
    return Packing("nibbles" if bits < 8 else "bytes", bits, group, is_float=True)


def _of_algorithm(declared: QuantSettings) -> Packing:
    algorithm = str(declared.get("quant_algo")).upper()
    if "FP4" in algorithm:
        return MXFP4 if "MXFP4" in algorithm else NVFP4
    if algorithm.startswith(("W4", "INT4")):
        return Packing("packed", 4, declared.group or 0)
    if "8" in algorithm:
        return MXFP8 if "MXFP8" in algorithm else FP8
    raise Underivable(f"the layout of {algorithm[:40]} is not known")


def _of_method(declared: QuantSettings) -> Packing:
    method = str(declared.get("quant_method")).lower()
    if declared.get("quant_algo"):
        return _of_algorithm(declared)
    if declared.get("load_in_4bit"):
        return Packing("bitsandbytes", 4, 64)
    if declared.get("load_in_8bit"):
        return Packing("bytes", 8)
    if "fp8" in method:
        return MXFP8 if method == "mxfp8" else _block_fp8(declared)
    if declared.bits and declared.get("bits", "w_bit"):  # GPTQ and its kin never write num_bits
        return Packing("words", declared.bits, declared.group or 0)
    raise Underivable(f"the layout of its quantization, {method[:40]}, is not known")


def _block_fp8(declared: QuantSettings) -> Packing:
    return FP8._replace(group=128 if declared.get("weight_block_size") else 0)
