"""The tensors that a checkpoint holds for one module, plain or quantized."""

import math
import re
from typing import NamedTuple

from msgspec.structs import replace

from doctor.facts.model import TensorGroup
from doctor.models.derivation.packings import Packing
from doctor.models.headers import BITS, DTYPE_NAMES, Tensor, grouped

Shapes = dict[str, tuple[int, ...]]  # each module's weight, with its outputs first
Stored = dict[str, tuple[str, tuple[int, ...]]]

FLOAT_TYPES = {name: stored for stored, name in DTYPE_NAMES.items()}
# Quantizers leave routers, towers and embeddings as they are.
QUANTIZABLE = re.compile(r"lm_head|model\.(encoder\.)?layers\.\d+\.(?!mlp\.gate$|eh_proj|self_attn\.compressor)")


class Weights(NamedTuple):
    modules: Shapes
    packings: dict[str, Packing | None]
    dtype: str
    experts: int

    def groups(self) -> tuple[TensorGroup, ...]:
        groups = grouped(tensor for name in self.modules for tensor in self._tensors(name, self.packings.get(name)))
        return tuple(replace(each, count=each.count * self._copies(each.name)) for each in groups)

    def bytes_as(self, module: str, packing: Packing | None) -> int:
        return sum(tensor.bytes for tensor in self._tensors(module, packing)) * self._copies(module)

    def bytes_by_module(self) -> dict[str, int]:
        return {module: self.bytes_as(module, self.packings.get(module)) for module in self.modules}

    def _tensors(self, module: str, packing: Packing | None) -> list[Tensor]:
        return _stored(module, self.modules[module], self.dtype, packing)

    def _copies(self, name: str) -> int:
        """Counts the tensors that a name stands for: one expert stands for all of its layer's."""
        return self.experts if ".experts." in name else 1


def prefixed(prefix: str, modules: Shapes) -> Shapes:
    return {f"{prefix}.{name}": sides for name, sides in modules.items()}


def is_quantizable(module: str, sides: tuple[int, ...]) -> bool:
    return len(sides) == 2 and bool(QUANTIZABLE.match(module))


def _stored(module: str, sides: tuple[int, ...], dtype: str, packing: Packing | None) -> list[Tensor]:
    plain = FLOAT_TYPES[dtype]
    parts = _quantized(sides[0], sides[1], plain, packing) if packing else {"weight": (plain, sides)}
    return [
        Tensor(f"{module}.{name}", kind, shape, math.prod(shape) * BITS[kind] // 8)
        for name, (kind, shape) in parts.items()
    ]


def _quantized(rows: int, columns: int, plain: str, packing: Packing) -> Stored:
    groups = math.ceil(columns / packing.group) if packing.group else 1
    if packing.layout == "words":
        return {
            "qweight": ("I32", (columns * packing.bits // 32, rows)),
            "qzeros": ("I32", (groups, rows * packing.bits // 32)),
            "scales": ("F16", (groups, rows)),
        }
    if packing.layout == "packed":
        return {"weight_packed": ("I32", (rows, columns * packing.bits // 32)), "weight_scale": (plain, (rows, groups))}
    if packing.layout == "nibbles":
        scale = "F8_E4M3" if packing.group == 16 else "U8"
        return {"weight": ("U8", (rows, columns // 2)), "weight_scale": (scale, (rows, groups))}
    if packing.layout == "microscaled":
        return {"weight": ("F8_E4M3", (rows, columns)), "weight_scale": ("U8", (rows, groups))}
    if packing.layout == "bitsandbytes":
        return {"weight": ("U8", (rows * columns // 2, 1)), "weight.absmax": ("F32", (rows * groups,))}
    blocks = (math.ceil(rows / packing.group), groups) if packing.group else (1,)
    return {"weight": ("F8_E4M3" if packing.is_float else "I8", (rows, columns)), "weight_scale": ("F32", blocks)}
