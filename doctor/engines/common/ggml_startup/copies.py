"""The sparse copies that a program is given, and the miniatures that stand in for large ones.

A program reads or copies every page of its weights as it starts, so a large model would fill the RAM with zeros.
"""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import msgspec

from doctor.facts import GIB
from doctor.models.ggml_types import TensorTypes
from doctor.models.gguf_miniature import GgufModel

T = TypeVar("T")

WHOLE_BYTES = GIB  # a model up to this size is loaded as it is
LARGEST_BYTES = 4 * GIB  # of a miniature
PATTERN_LAYERS = 6  # within so many, most models with sliding windows have a layer that attends to everything


@dataclass(frozen=True)
class Copies:
    """The files of a deploy. A model may be in several parts."""

    model: tuple[Path, ...]
    draft: tuple[Path, ...] = ()
    projector: Path | None = None
    adapters: tuple[Path, ...] = ()
    shrunk: tuple[str, ...] = ()  # which of "model" and "draft" are miniatures
    gaps: tuple[str, ...] = ()

    @property
    def bytes(self) -> int:
        files = (*self.model, *self.draft, *self.adapters, self.projector)
        return sum(file.stat().st_size for file in files if file)


def from_job(value: object, kind: type[T]) -> T:
    return msgspec.convert(value, kind, dec_hook=lambda wanted, text: wanted(text))


def is_large(parts: Sequence[Path]) -> bool:
    return sum(part.stat().st_size for part in parts) > WHOLE_BYTES


def affordable(copies: Copies, types: TensorTypes, scratch: Path) -> Iterator[Copies]:
    """Yields versions that are cheap to load, to try in turn. Some architectures need their later layers."""
    copies = _with_small_draft(copies, types, scratch)
    if not is_large(copies.model):
        yield copies
        return
    model = GgufModel(copies.model, types)
    for layers in _choices_of_layers(model):
        gap = f"A miniature with {len(layers)} of the model's {model.layer_count} layers stood in for its weights."
        yield replace(
            copies,
            model=(_miniature(model, layers, scratch),),
            adapters=tuple(_miniature(GgufModel([each], types), layers, scratch) for each in copies.adapters),
            shrunk=(*copies.shrunk, "model"),
            gaps=(*copies.gaps, gap),
        )


def _choices_of_layers(model: GgufModel) -> list[tuple[int, ...]]:
    wanted = [model.layers_of_every_kind(), model.first_layers(PATTERN_LAYERS), model.first_layers(model.layer_count)]
    choices = dict.fromkeys([*wanted, model.first_layers(1)])
    return [layers for layers in choices if model.miniature_bytes(layers) <= LARGEST_BYTES]


def _with_small_draft(copies: Copies, types: TensorTypes, scratch: Path) -> Copies:
    if not is_large(copies.draft):
        return copies
    draft = GgufModel(copies.draft, types)
    miniature = _miniature(draft, draft.layers_of_every_kind(), scratch)
    gap = "A miniature stood in for the draft, whose whole list of tensors was not read."
    return replace(copies, draft=(miniature,), shrunk=("draft",), gaps=(*copies.gaps, gap))


def _miniature(model: GgufModel, layers: Sequence[int], scratch: Path) -> Path:
    path = Path(tempfile.mkdtemp(dir=scratch), model.first_part.name)
    model.write_miniature(path, layers)
    return path
