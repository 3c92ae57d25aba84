"""The ways of packing a weight that a quantization config allows."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from doctor.facts.model import Model
from doctor.models.figures import Config, Figures
from doctor.models.quantization import declared_quantization
from doctor.models.stated import is_size


class Packing(NamedTuple):
    """None stands for what the config leaves unsaid."""

    bits: int | None
    group: int | None  # inputs that share a scale, or 0 for all of them
    block: tuple[int, int] | None
    has_zeros: bool


class Declared:
    """An override may apply to any module, since engines match its pattern against names of their own."""

    def __init__(self, model: Model) -> None:
        self.method = model.quantization.method if model.quantization else ""
        self.settings: Config = declared_quantization(model.config) or {}
        groups = [each["weights"] for each in self._sections("config_groups") if isinstance(each.get("weights"), dict)]
        overrides = [self.settings | each for each in self._sections("dynamic", "extra_config")]
        self.packings = list(dict.fromkeys(map(self._packing, groups or [self.settings, *overrides])))

    def _sections(self, *keys: str) -> Iterator[Config]:
        for key in keys:
            if isinstance(table := self.settings.get(key), dict):
                yield from (each for each in table.values() if isinstance(each, dict))

    def _packing(self, settings: Config) -> Packing:
        get = Figures(settings).get
        bits, group = get("bits", "w_bit", "num_bits"), get("group_size", "q_group_size")
        is_whole = group == -1 or get("strategy") in ("channel", "tensor")
        is_asymmetric = get("zero_point") is not False if self.method == "awq" else get("sym", "symmetric") is False
        return Packing(
            bits=bits if is_size(bits) else None,
            group=0 if is_whole else group if is_size(group) else None,
            block=_block(get("weight_block_size", "block_structure")),
            has_zeros=is_asymmetric,
        )


def _block(sides: Any) -> tuple[int, int] | None:
    return (sides[0], sides[1]) if isinstance(sides, list) and len(sides) == 2 and all(map(is_size, sides)) else None
