"""Copies the headers of the files that llama.cpp would load."""

import contextlib
import os
import re
from pathlib import Path, PurePosixPath

from doctor.engines.common.ggml_startup.copies import Copies
from doctor.facts import Request
from doctor.facts.model import Checkpoint, Model
from doctor.models.gguf_model import PART
from doctor.models.locations import Locations
from doctor.models.source import ModelSource
from doctor.models.staging import write_sparse_gguf
from doctor.target import Target

BITS = re.compile(r"[-.][A-Z_]*(\d+)\w*\.gguf$", re.I)


def stage(request: Request, model: Model, target: Target, folder: Path) -> Copies | None:
    """Gives None unless every file is a GGUF. Raises AccessError, DamagedFile or OSError."""
    if not all(each.is_gguf for each in (model, *model.companions.values())):
        return None
    with contextlib.closing(Locations(target)) as locations:
        by_role: dict[str, list[tuple[Path, ...]]] = {"draft": [], "projector": [], "adapter": []}
        for number, companion in enumerate(request.companions):
            part = model.companions[companion.id].parts[0]
            copies = _copied(_source(part, locations), list(part.weight_files), folder / str(number))
            by_role[companion.role].append(copies)
        own = model.parts[0]
        source, names = _source(own, locations), list(own.weight_files)
        if own.source != "folder" and not by_role["projector"] and (name := _projector_of(names[0], source)):
            by_role["projector"].append(_copied(source, [name], folder / "projector"))
        return Copies(
            model=_copied(source, names, folder / "model"),
            draft=next(iter(by_role["draft"]), ()),
            projector=next((parts[0] for parts in by_role["projector"]), None),
            adapters=tuple(parts[0] for parts in by_role["adapter"]),
        )


def _source(part: Checkpoint, locations: Locations) -> ModelSource:
    if part.source == "hub":
        return locations.hub().open(part.id, part.commit)
    return ModelSource(part.id, Path(part.folder or ""))


def _copied(source: ModelSource, names: list[str], folder: Path) -> tuple[Path, ...]:
    copies = {name: folder / os.path.basename(name) for name in names}
    for name, copy in copies.items():
        write_sparse_gguf(source, name, copy)
    return tuple(copies.values())


def _projector_of(model: str, source: ModelSource) -> str | None:
    """Picks the projector that -hf fetches unasked, as find_best_mmproj in common/download.cpp does."""
    folders = PurePosixPath(model).parents
    names = (name for name in sorted(source.names) if "mmproj" in name and name.endswith(".gguf"))
    distances = {
        name: (folders.index(folder), abs(_bits(name) - _bits(model)))
        for name in names
        if (folder := PurePosixPath(name).parent) in folders
    }
    return min(distances, key=distances.__getitem__, default=None)


def _bits(name: str) -> int:
    found = BITS.search(PART.sub(".gguf", name))
    return int(found[1]) if found else 0
