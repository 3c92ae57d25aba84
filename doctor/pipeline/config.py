"""Settings from llmdoctor.toml, or from [tool.llmdoctor] in pyproject.toml."""

import os
from pathlib import Path
from typing import Any

import msgspec

from doctor.errors import UsageError, did_you_mean
from doctor.pipeline.settings import SETTINGS, tidied

LIMIT_BYTES = 1_000_000
OUTPUT_SETTINGS = ("format", "output", "verbose", "yes")
ENGINES_OWN = ("quantize", "attention", "dtype", "kv_cache_dtype")  # whose words depend on the engine
OTHER_NAMES = {
    "model": "model_id",
    "quantization": "quantize",
    **dict.fromkeys(("max_model_len", "context"), "max_total_tokens"),
    **dict.fromkeys(("tensor_parallel_size", "tp"), "num_shard"),
}


def read_config(named: Path | None) -> dict[str, Any]:
    """A file that is not named is looked for in the working folder. Its paths are relative to itself."""
    path = named or next(filter(os.path.isfile, map(Path, ("llmdoctor.toml", "pyproject.toml"))), None)
    if path is None:
        return {}
    settings: dict[str, Any] = {}
    known = (*SETTINGS, *OUTPUT_SETTINGS, "command")
    for key, value in _table(path, is_named=named is not None).items():
        name = OTHER_NAMES.get(key.replace("-", "_"), key.replace("-", "_"))
        if name not in known:
            spellings = [each.replace("_", "-") for each in (*known, *OTHER_NAMES)]
            raise UsageError(f"{path}: there is no setting called {key}.{did_you_mean(key, spellings)}")
        if name in settings:
            raise UsageError(f"{path}: {key} is set twice, under two spellings.")
        settings[name] = _value(name, value, path)
    try:
        tidied(
            {name: value for name, value in settings.items() if name in SETTINGS and name not in ENGINES_OWN},
            "transformers",
        )
    except UsageError as error:
        raise UsageError(f"{path}: {str(error).removeprefix('--')}") from error
    return settings


def _table(path: Path, is_named: bool) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(LIMIT_BYTES + 1)
        if path.name == "pyproject.toml" and not is_named and b"llmdoctor" not in content:
            return {}  # another tool's file, whatever state it is in
        if len(content) > LIMIT_BYTES:
            raise UsageError(f"{path} is too large for a config: the limit is {LIMIT_BYTES:,} bytes.")
        document = msgspec.toml.decode(content.decode("utf-8-sig"))
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text, which TOML must be. Save it as UTF-8.") from error
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from error
    tools = document.get("tool")
    found = tools.get("llmdoctor") if isinstance(tools, dict) else None if path.name == "pyproject.toml" else document
    if found is None and not is_named:
        return {}
    if not isinstance(found, dict):
        raise UsageError(f"{path} has no [tool.llmdoctor] table.")
    return found


def _value(name: str, value: Any, path: Path) -> Any:
    if isinstance(value, dict) or (isinstance(value, list) and name not in ("ignore", "output", "command")):
        raise UsageError(f"{path}: {name} takes one value, not {value!r}.")
    if name in ("engine_version", "driver", "revision") and isinstance(value, float):
        raise UsageError(f"{path}: put {name} in quotes. As a number, it may lose digits: it was read as {value}.")
    if name in ("verbose", "yes") and not isinstance(value, bool):
        raise UsageError(f"{path}: {name} takes true or false, not {value!r}.")
    if name == "command":
        return [str(word) for word in value] if isinstance(value, list) else ["sh", "-c", str(value)]
    if name == "output":
        return [path.parent / str(each) for each in (value if isinstance(value, list) else [value])]
    is_path = name == "machine" or (name in ("model_id", "python") and os.path.exists(path.parent / str(value)))
    return str(path.parent / os.path.expanduser(str(value))) if is_path and value and path.parent != Path() else value
