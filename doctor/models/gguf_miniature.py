"""A small stand-in for a large GGUF model: its metadata and its first layers, in a sparse file."""

import math
import re
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from doctor.models.ggml_types import TENSOR_TYPES, TensorTypes
from doctor.models.gguf import ARRAY, SCALARS, Header, encoded_metadata, read_gguf
from doctor.models.gguf_model import WINDOW_PATTERNS
from doctor.models.headers import Tensor
from doctor.models.layers import MAX_LAYERS
from doctor.models.staging import write_sparse_copy

LAYER = re.compile(r"(?<=^blk\.)\d+(?=\.)")
OF_THE_FILE = re.compile(r"split\..*|general\.alignment")
CODES = {kind.name: code for code, kind in TENSOR_TYPES.items()}
SMALL_TYPES = (TENSOR_TYPES[CODES["Q2_K"]], TENSOR_TYPES[CODES["Q4_0"]])  # every build has them
LARGE_ELEMENTS = 1 << 22  # smaller tensors, such as routers and convolutions, may need the type that they have
VERSION, ALIGNMENT, UINT32 = 3, 32, 4


class GgufModel:
    """The headers of a model's parts, or of an adapter."""

    def __init__(self, parts: Sequence[Path], types: TensorTypes = TENSOR_TYPES) -> None:
        headers = [_header(part, types) for part in parts]
        self.first_part, self._metadata = parts[0], headers[0].metadata
        self._family = str(self._metadata.get("general.architecture"))
        self._tensors = [tensor for header in headers for tensor in header.tensors]
        self.layer_count = min(self._number("block_count"), MAX_LAYERS)
        self._ordinary_layers = max(self.layer_count - self._number("nextn_predict_layers"), 0)

    def first_layers(self, count: int) -> tuple[int, ...]:
        """Lists so many layers from the start, and those at the end that predict further tokens."""
        return (*range(min(count, self._ordinary_layers)), *range(self._ordinary_layers, self.layer_count))

    def layers_of_every_kind(self) -> tuple[int, ...]:
        """Lists the fewest first layers that hold one of each kind, by their tensors and their windows."""
        kinds: list[set[tuple[str, tuple[int, ...]]]] = [set() for _ in range(self._ordinary_layers)]
        for tensor in self._tensors:
            if (layer := _layer_of(tensor)) is not None and layer < len(kinds):
                kinds[layer].add((LAYER.sub("", tensor.name), tensor.shape))
        last_new = max(map(kinds.index, kinds), default=0)
        return self.first_layers(max(last_new + 1, WINDOW_PATTERNS.get(self._family, 1)))

    def miniature_bytes(self, layers: Sequence[int]) -> int:
        sizes = Counter[int | None]()
        for tensor in self._tensors:
            sizes[_layer_of(tensor)] += _in_small_type(tensor).bytes
        return sum(sizes[layer] for layer in (None, *layers))

    def write_miniature(self, path: Path, layers: Sequence[int]) -> None:
        entries = [_string(key) + value for key, value in self._entries(layers)]
        infos, offset = [], 0
        for tensor in self._kept(layers):
            rank = len(tensor.shape)
            figures = struct.pack(f"<I{rank}QIQ", rank, *reversed(tensor.shape), CODES[tensor.dtype], offset)
            infos.append(_string(tensor.name) + figures)
            offset += _aligned(tensor.bytes)
        header = b"".join([b"GGUF", struct.pack("<IQQ", VERSION, len(infos), len(entries)), *entries, *infos])
        write_sparse_copy(path, header, _aligned(len(header)) + offset)

    def _number(self, name: str) -> int:
        value = self._metadata.get(f"{self._family}.{name}")
        return max(value, 0) if isinstance(value, int) else 0

    def _kept(self, layers: Sequence[int]) -> Iterator[Tensor]:
        numbers = {layer: number for number, layer in enumerate(layers)}
        for tensor in map(_in_small_type, self._tensors):
            if (layer := _layer_of(tensor)) is None:
                yield tensor
            elif layer in numbers:
                yield tensor._replace(name=LAYER.sub(str(numbers[layer]), tensor.name))

    def _entries(self, layers: Sequence[int]) -> Iterator[tuple[str, bytes]]:
        with self.first_part.open("rb") as file:
            encoded = encoded_metadata(file, self.first_part.stat().st_size)
        for key, value in encoded.items():
            members = self._metadata[key]
            is_for_each_layer = isinstance(members, list) and len(members) == self.layer_count
            if key == f"{self._family}.block_count":
                yield key, struct.pack("<II", UINT32, len(layers))
            elif is_for_each_layer and key.startswith(f"{self._family}."):
                _, kind = struct.unpack_from("<II", value)
                kept = [members[layer] for layer in layers]
                yield key, struct.pack(f"<IIQ{len(kept)}{SCALARS[kind]}", ARRAY, kind, len(kept), *kept)
            elif not OF_THE_FILE.fullmatch(key):
                yield key, value


def _header(path: Path, types: TensorTypes) -> Header:
    with path.open("rb") as file:
        return read_gguf(file, path.stat().st_size, types)


def _layer_of(tensor: Tensor) -> int | None:
    found = LAYER.search(tensor.name)
    return int(found[0]) if found else None


def _in_small_type(tensor: Tensor) -> Tensor:
    elements = math.prod(tensor.shape)
    if elements < LARGE_ELEMENTS or len(tensor.shape) > 3 or "pos" in tensor.name:  # positions are added, as floats
        return tensor
    for kind in SMALL_TYPES:
        length = elements // kind.block_elements * kind.block_bytes
        if tensor.shape[-1] % kind.block_elements == 0 and length < tensor.bytes:
            return tensor._replace(dtype=kind.name, bytes=length)
    return tensor


def _string(text: str) -> bytes:
    encoded = text.encode()
    return struct.pack("<Q", len(encoded)) + encoded


def _aligned(length: int) -> int:
    return math.ceil(length / ALIGNMENT) * ALIGNMENT
