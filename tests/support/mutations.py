"""Breaks a whole checkpoint in the ways that people do, and says what the comparison makes of each."""

import copy
import random
from pathlib import Path

from msgspec.structs import replace

from doctor.memory.weights import Holding, held_weights, total_bytes
from doctor.models import ModelReader, keys
from doctor.models.checkpoint import MODEL_FILES, CheckpointReader
from doctor.models.consistency import disagreements
from doctor.models.consistency.inventory import LAYER_NUMBER, Inventory
from doctor.models.figures import text_section
from doctor.models.headers import NUMBER
from doctor.models.shape import shape_of
from doctor.models.source import ModelSource
from doctor.models.stated import Stated
from doctor.target import Target
from tests.support.deploys import own_stack

FIGURES = {
    "hidden size": keys.HIDDEN,
    "layers": keys.LAYERS,
    "KV heads": keys.KV_HEADS,
    "feed-forward width": (*keys.EXPERT_INTERMEDIATE, *keys.INTERMEDIATE),
    "vocabulary": keys.VOCABULARY,
    "experts": keys.EXPERTS,
}
SHARDS = 8


def read(folder):
    return ModelReader(Target.here(), own_stack()).model(str(folder))


def verdict(problems):
    certainties = {problem.certain for problem in problems}
    return "fail" if True in certainties else "warn" if certainties else "pass"


def mutated_verdicts(folder, model, drops=3):
    """Yields what was done, to which tensor or key, and the verdict."""
    reader = CheckpointReader(ModelSource(str(folder), Path(folder)))
    reader.checkpoint(MODEL_FILES)
    for kind, lost in _losses(reader.tensors, random.Random(Path(folder).name), drops):
        kept = Inventory(tensor for tensor in reader.tensors if tensor.name not in lost)
        yield kind, min(lost), verdict(disagreements(model, model.shape, kept))
    inventory, defaults = Inventory(reader.tensors), model.implementation.defaults if model.implementation else {}
    for kind, key, config in _changed_configs(model.config):
        shape = shape_of(config, defaults, model.tensors)
        yield kind, key, verdict(disagreements(replace(model, config=config), shape, inventory))


def _losses(tensors, chance, drops):
    names = [tensor.name for tensor in tensors]
    for name in chance.sample(names, drops):
        yield "one tensor dropped", {name}
    length = max(len(names) // SHARDS, 1)
    start = chance.randrange(SHARDS) * length
    yield "one shard of eight dropped", set(names[start : start + length] or names[:1])
    yield "the last shard alone", set(names[:-length])
    name = chance.choice([name for name in names if LAYER_NUMBER.search(name)] or names)
    yield (
        "one tensor dropped from every layer",
        {each for each in names if NUMBER.sub("*", each) == NUMBER.sub("*", name)},
    )


def _changed_configs(config):
    for kind, names in FIGURES.items():
        if figure := Stated(config).figure(*names):
            for direction, value in (("doubled", figure.value * 2), ("halved", figure.value // 2)):
                changed = copy.deepcopy(config)
                text_section(changed)[figure.key] = value
                if value:
                    yield f"{kind} {direction}", figure.key, changed


def error_of_derived_weights(folder, model, scratch):
    """Gives the share by which the weights that the config alone implies exceed the true ones, or None."""
    scratch.mkdir()
    for file in Path(folder).glob("*config.json"):
        (scratch / file.name).write_bytes(file.read_bytes())
    derived = read(scratch)
    if not derived.is_derived:
        return None
    guess, truth = (total_bytes(held_weights(m.tensors, m.shape, Holding(dtype="bfloat16"))) for m in (derived, model))
    return guess / truth - 1
