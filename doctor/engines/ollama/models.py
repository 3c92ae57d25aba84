"""A recipe as the doctor's Model: its GGUF headers, with the parameters that move its memory."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from doctor.engines.ollama.manifests import WEIGHTS
from doctor.engines.ollama.recipes import Recipe
from doctor.facts import Fact
from doctor.facts.model import Model
from doctor.models.ggml_types import TENSOR_TYPES
from doctor.models.gguf_model import read_gguf_files
from doctor.models.source import ModelSource

PARAMETERS_KEY = "parameters"  # in a Model's config
MXFP4 = 39
TYPES = TENSOR_TYPES | {4: TENSOR_TYPES[MXFP4]}  # its first files of gpt-oss have a code of their own


class Parameters(Fact, frozen=True, kw_only=True):
    """A model's own parameters, which win over the server's variables."""

    num_ctx: int = 0
    num_batch: int = 512
    num_gpu: int = -1  # layers
    use_mmap: bool | None = None
    has_draft: bool = False
    requires: str = ""  # a release


def parameters_of(model: Model | None) -> Parameters:
    return msgspec.convert(model.config.get(PARAMETERS_KEY, {}) if model else {}, Parameters)


def read_model(model_id: str, recipe: Recipe) -> Model:
    parts = dict(_parts(recipe))
    model = parts.pop("model", None) or parts.pop("projector")
    config = model.config | {PARAMETERS_KEY: msgspec.to_builtins(_parameters(recipe))}
    if model.checkpoint and recipe.stored:
        model = replace(model, checkpoint=replace(model.checkpoint, place=recipe.stored.place))
    return replace(model, id=model_id, config=config, companions=parts)


def _parts(recipe: Recipe) -> Iterator[tuple[str, Model]]:
    if recipe.stored:
        for layer in recipe.stored.manifest.of_kind(*WEIGHTS):
            yield layer.kind, read_gguf_files(recipe.stored.blobs, [layer.file], TYPES)
    for path in (*recipe.files, *filter(None, [recipe.adapter])):
        part = read_gguf_files(ModelSource(str(path), path.parent), [path.name], TYPES)
        kind = "projector" if part.shape and part.shape.model_type == "clip" else "model"
        yield "adapter" if path == recipe.adapter else kind, part


def _parameters(recipe: Recipe) -> Parameters:
    found: dict[str, Any] = {}
    if stored := recipe.stored:
        for layer in stored.manifest.of_kind("params"):
            found |= msgspec.to_builtins(stored.json(layer.file, Parameters))
        found["requires"] = stored.json(stored.manifest.config.file, Parameters).requires
    modelfile = recipe.modelfile
    noted = {"has_draft": modelfile.has_draft}
    return msgspec.convert(found | modelfile.parameters | modelfile.texts | noted, Parameters)
