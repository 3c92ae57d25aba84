"""Parses a config's quantization_config, in the spelling of any quantizer."""

from typing import Any, NamedTuple

from doctor.models.figures import BadConfig, Config, Figures, text_section
from doctor.models.stated import is_size

BITS_KEYS = ("bits", "w_bit", "num_bits")
GROUP_KEYS = ("group_size", "q_group_size")
BLOCK_KEYS = ("weight_block_size", "block_structure")


class QuantSettings(Figures):
    """The settings for some modules' weights or activations. None stands for what the config leaves unsaid."""

    def __init__(self, *sections: Config) -> None:
        super().__init__(*sections)
        bits, group, block = self.get(*BITS_KEYS), self.get(*GROUP_KEYS), self.get(*BLOCK_KEYS)
        self.bits: int | None = bits if is_size(bits) else None
        self.group: int | None = group if is_size(group) else None  # inputs that share a scale
        self.is_ungrouped = group == -1 or self.get("strategy") in ("channel", "tensor")
        self.block = tuple(block) if isinstance(block, list) and len(block) == 2 and all(map(is_size, block)) else None
        self.is_symmetric = self.get("sym", "symmetric") is not False
        self.is_float = self.get("type") == "float"


class ConfigGroup(NamedTuple):
    targets: list[str]
    weights: Config | None
    activations: Config | None


class QuantizationConfig:
    """What a config declares of its quantization. Its `raw` is empty for a model that has none."""

    def __init__(self, config: Config) -> None:
        raw = Figures(config, text_section(config)).get("quantization_config", "compression_config") or {}
        if not isinstance(raw, dict):
            raise BadConfig(f"quantization_config is {raw!r}, where an object belongs")
        self.raw = raw = (_object(raw.get("quantization")) or {}) | raw  # as ModelOpt's own file nests it
        self.settings = QuantSettings(raw)
        self.method = _method(raw)
        self.groups = [
            ConfigGroup(_texts(it.get("targets")), _object(it.get("weights")), _object(it.get("input_activations")))
            for it in _objects(raw.get("config_groups")).values()
        ]
        self.by_layer = _objects(raw.get("quantized_layers"))  # ModelOpt's
        self.by_pattern = _objects(raw.get("dynamic"))  # GPTQModel's: `-:` comes before those to leave alone
        self.by_name = _objects(raw.get("extra_config"))  # AutoRound's

    def modules_under(self, key: str) -> list[str]:
        return _texts(self.raw.get(key))

    def alternatives(self) -> list[QuantSettings]:
        """Lists all that any module may have, since engines match an override's pattern against names of their own."""
        if grouped := [QuantSettings(each.weights) for each in self.groups if each.weights is not None]:
            return grouped
        overrides = (*self.by_pattern.values(), *self.by_name.values())
        return [self.settings, *(QuantSettings(self.raw | each) for each in overrides)]


def _method(raw: Config) -> str:
    if raw.get("load_in_4bit"):
        return str(raw.get("bnb_4bit_quant_type", "fp4"))
    if raw.get("load_in_8bit"):
        return "int8"
    method = str(raw.get("quant_method") or "").lower()
    is_modelopt = method.startswith("modelopt") or (not method and raw.get("quant_algo"))
    return "modelopt" if is_modelopt else method or "undeclared"


def _object(value: Any) -> Config | None:
    return value if isinstance(value, dict) else None


def _objects(value: Any) -> dict[str, Config]:
    return {name: each for name, each in (_object(value) or {}).items() if isinstance(each, dict)}


def _texts(value: Any) -> list[str]:
    return [each for each in value if each and isinstance(each, str)] if isinstance(value, list) else []
