"""The model: its config and tensor headers, from a folder or the Hub."""

import copy
import os
import re
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from doctor.errors import UsageError, did_you_mean
from doctor.facts import AccessProblem, Companion, Implementation, Model, Stack
from doctor.observe import transformers_source
from doctor.observe.machine.host import hub_cache
from doctor.observe.model import consistency, shape
from doctor.observe.model.checkpoint import ADAPTER_FILES, MODEL_FILES, CheckpointReader
from doctor.observe.model.gguf_model import read_gguf_model
from doctor.observe.model.source import AccessError, Source

OBJECT_STORE = re.compile(r"(s3|gs|gcs|az|abfss?|oss|oci|redis|instance)://", re.I)
BULKY_KEYS = ("id2label", "label2id", "task_specific_params")


def observe_model(model_id: str, revision: str | None, stack: Stack, wants_gguf: bool = False) -> Model:
    location, tag = _split_gguf(model_id)

    def read(source: Source) -> Model:
        has_gguf = any(name.endswith(".gguf") for name in source.names)
        if tag or (has_gguf and (wants_gguf or not source.names.intersection((*MODEL_FILES, *ADAPTER_FILES)))):
            return read_gguf_model(source, tag)
        return _read(source, stack)

    return _observed(model_id, lambda: _from_best_source(location, revision, read))


def observe_companion(companion: Companion, stack: Stack, wants_gguf: bool) -> Model:
    """A draft model borrows the tokenizer, and an adapter the base model."""
    if wants_gguf:
        return observe_model(companion.id, None, stack, wants_gguf)

    def read(source: Source) -> Model:
        if companion.role == "draft":
            return _read_full(source, stack, has_other_tokenizer=True)
        reader = CheckpointReader(source)
        config, adapter = reader.json("adapter_config.json"), reader.checkpoint(ADAPTER_FILES)
        return Model(id=source.id, adapter=adapter, config=config or {}, problems=tuple(reader.problems))

    return _observed(companion.id, lambda: _from_best_source(companion.id, None, read))


def with_overrides(model: Model, overrides: shape.Config, stack: Stack) -> Model:
    """As an engine's flag changes the config. Without a section of their own, they are meant for the text model."""
    config = copy.deepcopy(model.config)
    for key, value in overrides.items():
        section = config if key in config else shape.text_section(config)
        is_partial = key.endswith("_config") and isinstance(value, dict) and isinstance(section.get(key), dict)
        section[key] = section[key] | value if is_partial else value
    try:
        return _described(model, config, stack)
    except shape.BadConfig as error:
        raise UsageError(f"The launch command overrides the config so that {error}.") from error


def _observed(model_id: str, read: Callable[[], Model]) -> Model:
    if OBJECT_STORE.match(model_id):
        return Model(id=model_id, access=AccessProblem("out-of-sight", model_id, "It lies in an object store."))
    try:
        return replace(read(), id=model_id)
    except AccessError as error:
        return Model(id=model_id, access=error.problem)


def _split_gguf(model_id: str) -> tuple[str, str | None]:
    """A folder or repository, and the file or quantization within it."""
    if tagged := re.fullmatch(r"([\w.-]+/[\w.-]+):([\w./-]+)", model_id):
        return tagged[1], tagged[2]
    path = os.path.expanduser(model_id)
    if path.lower().endswith(".gguf") and os.path.isfile(path):
        return os.path.dirname(os.path.abspath(path)), os.path.basename(path)
    return model_id, None


def _from_best_source(model_id: str, revision: str | None, read: Callable[[Source], Model]) -> Model:
    if _is_path(model_id):
        if revision:
            raise UsageError(f"--revision names a commit on the Hub, and {model_id} is a local path.")
        return read(_folder(model_id))
    hub_cache()  # the first import of the client, which may refuse its variables
    from doctor.observe.model import hub  # slow to import

    try:
        return read(hub.open_repository(model_id, revision))
    except AccessError as error:
        if error.problem.kind in ("not-found", "forbidden") and os.path.isdir(os.path.dirname(model_id)):
            return read(_folder(model_id))  # a mistyped relative path, which its message now shows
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
    return bool(spelled_as_one) or os.path.exists(model_id) or model_id.lower().endswith(".gguf")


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
        for problem in consistency.adapter_against_base(adapter.tensors, base.tensors):
            reader.note("adapter_config.json", "mismatched", problem)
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
            model = _described(model, config | _separate_quantization(reader, config), stack)
        except shape.BadConfig as error:
            reader.note("config.json", "malformed", str(error))
    for problem in consistency.config_against_tensors(model, model.shape) if model.shape and model.tensors else ():
        reader.note("config.json", "mismatched", problem)
    reader.expect_code(model.remote_code, "config.json")
    if model.shape and model.shape.task != "other" and not (checkpoint.has_tokenizer or has_other_tokenizer):
        reader.note("tokenizer.json", "missing", "there is no other tokenizer file either")
    return replace(model, problems=tuple(sorted(reader.problems, key=lambda problem: problem.file)))


def _separate_quantization(reader: CheckpointReader, config: shape.Config) -> shape.Config:
    """Early GPTQ and AWQ checkpoints keep their settings in a file of their own."""
    for name, method in (("quantize_config.json", "gptq"), ("quant_config.json", "awq")):
        if name in reader.source.names and not config.get("quantization_config"):
            return {"quantization_config": {"quant_method": method} | (reader.json(name) or {})}
    return {}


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
