"""The model: its config and tensor headers, from a folder or the Hub."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from doctor.errors import did_you_mean
from doctor.facts import AccessProblem, Implementation, Model, Stack
from doctor.observe import transformers_source
from doctor.observe.model import shape
from doctor.observe.model.checkpoint import ADAPTER_FILES, MODEL_FILES, CheckpointReader
from doctor.observe.model.source import AccessError, Source

BULKY_KEYS = ("id2label", "label2id", "task_specific_params")


def observe_model(model_id: str, revision: str | None, stack: Stack) -> Model:
    try:
        return _from_best_source(model_id, revision, lambda source: _read(source, stack))
    except AccessError as error:
        return Model(id=model_id, access=error.problem)


def _from_best_source(model_id: str, revision: str | None, read: Callable[[Source], Model]) -> Model:
    if _is_path(model_id):
        return read(_folder(model_id))
    from doctor.observe.model import hub  # slow to import

    try:
        return read(hub.open_repository(model_id, revision))
    except AccessError as error:
        if error.problem.kind != "unreachable" or error.problem.target != model_id:
            raise
        cached = read(hub.cached_repository(model_id, revision, otherwise=error.problem))
        if any(problem.damage == "missing" for problem in cached.problems):
            raise  # a partial cache says nothing about what the Hub holds
        return cached


def _is_path(model_id: str) -> bool:
    if "://" in model_id:
        return False
    spelled_as_one = re.match(r"[.~/\\]|[A-Za-z]:[/\\]", model_id) or model_id.count("/") > 1 or model_id.endswith("/")
    return bool(spelled_as_one) or os.path.exists(model_id)


def _folder(model_id: str) -> Source:
    path = Path(os.path.abspath(os.path.expanduser(model_id)))
    try:
        if path.is_dir():
            return Source(model_id, path)
        if path.exists():
            detail = f"It is a file. Name the folder that holds config.json, such as {path.parent}."
        else:
            siblings = os.listdir(path.parent) if path.parent.is_dir() else []
            detail = f"{path} does not exist.{did_you_mean(path.name, siblings)}"
    except OSError as error:
        detail = f"{path}: {error.strerror}."
    raise AccessError(AccessProblem("no-path", model_id, detail))


def _read(source: Source, stack: Stack) -> Model:
    is_adapter = "adapter_config.json" in source.names and not source.names.intersection(MODEL_FILES)
    return _read_adapter(source, stack) if is_adapter else _read_full(source, stack)


def _read_adapter(source: Source, stack: Stack) -> Model:
    reader = CheckpointReader(source)
    config = reader.json("adapter_config.json")
    adapter = reader.checkpoint(ADAPTER_FILES)
    base = Model(id=source.id)
    if config is not None and (name := config.get("base_model_name_or_path")):
        revision = str(config["revision"]) if config.get("revision") else None
        base = _from_best_source(str(name), revision, lambda found: _read_full(found, stack, adapter.has_tokenizer))
    elif config is not None:
        reader.note("adapter_config.json", "malformed", "it names no base_model_name_or_path")
    return replace(base, id=source.id, adapter=adapter, problems=(*reader.problems, *base.problems))


def _read_full(source: Source, stack: Stack, has_other_tokenizer: bool = False) -> Model:
    reader = CheckpointReader(source)
    if "config.json" not in source.names:
        nested = [] if source.kind == "hub" else sorted(source.folder.glob("*/**/config.json"))[:1]
        reader.note("config.json", "missing", f"there is one in {nested[0].parent}" if nested else "")
        return Model(id=source.id, problems=tuple(reader.problems))
    config = reader.json("config.json")
    checkpoint = reader.checkpoint(MODEL_FILES)
    model = Model(id=source.id, checkpoint=checkpoint)
    if config is not None:
        try:
            model = _described(model, config, stack)
        except shape.BadConfig as error:
            reader.note("config.json", "malformed", str(error))
    for module in {name.rpartition(".")[0] + ".py" for name in model.remote_code if "--" not in name}:
        if module not in source.names:
            reader.note(module, "missing", "config.json's auto_map names it")
    if model.shape and model.shape.task != "other" and not (checkpoint.has_tokenizer or has_other_tokenizer):
        reader.note("tokenizer.json", "missing", "there is no other tokenizer file either")
    return replace(model, problems=tuple(sorted(reader.problems, key=lambda problem: problem.file)))


def _described(model: Model, config: shape.Config, stack: Stack) -> Model:
    implementation = _implementation(config, stack)
    return replace(
        model,
        config={key: value for key, value in config.items() if key not in BULKY_KEYS},
        shape=shape.shape_of(config, implementation.defaults if implementation else {}, model.tensors),
        quantization=shape.stored_quantization(config),
        implementation=implementation,
        remote_code=tuple(sorted({name for name in shape.auto_map(config).values() if isinstance(name, str)})),
    )


def _implementation(config: shape.Config, stack: Stack) -> Implementation | None:
    if "transformers" not in stack.modules:
        return None
    model_type = str(config.get("model_type") or "")
    text_type = str(shape.text_section(config).get("model_type") or model_type)
    architecture = next(iter(shape.architectures(config)), "")
    return transformers_source.implementation(Path(stack.modules["transformers"]), model_type, text_type, architecture)
