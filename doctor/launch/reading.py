"""From the words after `--` to an engine and its settings."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from doctor.errors import UsageError
from doctor.facts import Companion, Launch, Request
from doctor.launch.flags import ENGINE_NAMES, FlagTable, Parsed, flag_table, parse, uses
from doctor.workloads.command import read_command
from doctor.workloads.docker import on_host

LONGEST_PROGRAM = 5
KNOWN = "vllm serve, text-generation-launcher, python -m sglang.launch_server, llama-server or transformers serve"


def engine_of(words: Sequence[str]) -> tuple[str, int] | None:
    """The engine that a command starts, and how many of its words name the program."""
    for length in range(1, min(len(words), LONGEST_PROGRAM) + 1):
        start = " ".join([os.path.basename(words[0]), *words[1:length]])
        for engine in ENGINE_NAMES:
            if re.fullmatch(flag_table(engine).programs, start):
                return engine, length
    return None


def _engine_of_image(image: str) -> str | None:
    return next((name for name in ENGINE_NAMES if re.search(flag_table(name).images, image)), None)


def read_launch(words: Sequence[str], engine: str | None, env: Mapping[str, str]) -> dict[str, Any]:
    """The Request's fields that the command sets."""
    workload, *others = read_command(
        words, env, lambda command, image: bool(engine_of(command) or (image and (engine or _engine_of_image(image))))
    )
    if others:
        raise UsageError(f"The shell line starts {len(others) + 1} servers. Check each by itself.")
    words, settings = workload.command, {}
    launch = Launch(
        env=dict(workload.env),
        folder=workload.folder,
        activate=workload.activate,
        container=workload.container,
        prefix=workload.prefix,
        skipped=workload.skipped,
    )
    if workload.container:
        image = workload.container.image
        engine = engine or _engine_of_image(image)
        if engine and (tag := re.search(rf"{flag_table(engine).versioned_images}v?(\d+\.\d+(\.\d+)?)", image)):
            settings["engine_version"] = tag[1]
    engine, length = _program(words, engine, launch)
    flags = flag_table(engine)
    prefix = (*launch.prefix, *words[:length]) if launch.prefix or length else tuple(flags.command.split())
    launch = replace(launch, program=tuple(words[:length]), arguments=tuple(words[length:]), prefix=prefix)
    arguments, unread = _with_config_file(launch, flags)
    parsed = parse(arguments, workload.environment(env), flags)
    launch = replace(
        launch,
        flags=tuple(dict.fromkeys(parsed.flags)),
        unmodelled=tuple(dict.fromkeys(parsed.unmodelled)),
        unmodelled_memory=tuple(dict.fromkeys(parsed.unmodelled_memory + unread)),
        refused=tuple(parsed.refused),
    )
    return settings | _as_settings(parsed, launch) | {"engine": engine, "launch": launch}


def read_environment(engine: str, env: Mapping[str, str]) -> dict[str, Any]:
    """TGI and llama.cpp also take their flags from variables."""
    parsed = parse([], env, flag_table(engine))
    if parsed.refused:
        raise UsageError(f"{engine} reads the environment, where {parsed.refused[0]}.")
    return _as_settings(parsed, Launch())


def _program(words: Sequence[str], engine: str | None, launch: Launch) -> tuple[str, int]:
    if started := engine_of(words):
        if engine not in (None, started[0]) and not launch.container:
            raise UsageError(f"--engine is {engine}, but the command starts {started[0]}.")
        return started
    if len(words) == 1 and not words[0].startswith("-") and not launch.container and engine in (None, "transformers"):
        raise UsageError(f"{words[0]!r} is not a launch command. To name a model, use --model-id.")
    if engine is None:
        what = f"the image {launch.container.image}" if launch.container else repr(" ".join(words[:3]))
        raise UsageError(f"llmdoctor cannot tell the engine from {what}. It knows {KNOWN}. Name one with --engine.")
    starts_with_word = words and not words[0].startswith("-")
    if starts_with_word and (not flag_table(engine).positional_model or re.match(r"(.*/)?python[\d.]*$", words[0])):
        raise UsageError(f"{words[0]!r} is neither a command that starts {engine} nor one of its flags.")
    return engine, 0


def _located(path: str, launch: Launch) -> str:
    if launch.container:
        return on_host(path, launch.container) or path
    beside = os.path.join(launch.folder or "", path)
    return beside if launch.folder and (path.startswith(".") or os.path.exists(beside)) else path


def _with_config_file(launch: Launch, flags: FlagTable) -> tuple[list[str], list[str]]:
    """The arguments after those of a --config file, which they override; and that flag, if it is out of sight."""
    named = [use.values[0] for use in uses(launch.arguments, flags) if use.name == "config" and use.values]
    if not named or (launch.container and not on_host(named[-1], launch.container)):
        return list(launch.arguments), ["--config"] * bool(named)
    import yaml

    path = Path(_located(named[-1], launch))
    try:
        content = yaml.safe_load(path.read_bytes()) or {}
    except OSError as error:
        raise UsageError(f"The command's --config {path} cannot be read: {error.strerror}.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"The command's --config {path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise UsageError(f"The command's --config {path} must hold `flag: value` lines.")
    return [*(word for key, value in content.items() for word in _as_words(key, value)), *launch.arguments], []


def _as_words(key: object, value: object) -> list[str]:
    if value is None or value is False:
        return []
    if value is True:
        return [f"--{key}=true"]
    texts = [
        json.dumps(v, default=str) if isinstance(v, dict) else str(v)
        for v in (value if isinstance(value, list) else [value])
    ]
    return [f"--{key}={text}" for text in texts]


def _as_settings(parsed: Parsed, launch: Launch) -> dict[str, Any]:
    values = {name: value for name, value in parsed.values.items() if value not in (None, "") and name != "config"}
    if repository := values.pop("repository", None):
        file = values.pop("file", None)
        values["model_id"] = f"{repository.partition(':')[0]}:{file}" if file else repository
    if "model_id" in values:
        values["model_id"] = _located(values["model_id"], launch)
    if "old_max_input_tokens" in values:
        values["both_input_flags"] = "max_input_tokens" in values
        values.setdefault("max_input_tokens", values.pop("old_max_input_tokens"))
    if values.get("max_total_tokens", 1) <= 0:
        values["fits_context"] = values.pop("max_total_tokens") < 0
    if values.get("device", "auto") not in ("auto", "cuda", "cpu", "mps"):
        values["device"] = "cuda" if values["device"].startswith("cuda") else "auto"
    if "rope_scaling" in values:
        values["overrides"] = values.get("overrides", {}) | {"rope_scaling": values.pop("rope_scaling")}
    companions = [Companion(found.role, _located(found.id, launch)) for found in _companions(values)]
    settings = {name: value for name, value in values.items() if name in Request.__struct_fields__}
    options = {name: value for name, value in values.items() if name not in settings}
    return settings | {"options": options, "companions": tuple(companions)}


def _companions(values: Mapping[str, Any]) -> Iterator[Companion]:
    for entry in values.get("adapters", ()):
        as_json = re.search(r'"(?:lora_)?path"\s*:\s*"([^"]+)"', entry)
        for each in [as_json[1]] if as_json else entry.split(","):
            yield Companion("adapter", each.rpartition("=")[2].partition("@")[0])
    draft = str(values.get("draft") or values.get("speculative", {}).get("model") or "")
    if draft and draft.strip("[]") != "ngram":
        yield Companion("draft", draft)
    if "projector" in values:
        yield Companion("projector", values["projector"])
