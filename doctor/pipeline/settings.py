"""From settings as people spell them to a valid Request."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from doctor.errors import UsageError, did_you_mean
from doctor.facts import DEPTHS, Request, release
from doctor.launch.flags import ENGINE_NAMES, flag_table, scaled_count
from doctor.launch.reading import engine_of, read_environment, read_launch
from doctor.launch.spelling import own_flag as flag
from doctor.target import Target

SPELLINGS = {
    "dtype": {
        **dict.fromkeys(("fp16", "half", "f16"), "float16"),
        **dict.fromkeys(("fp32", "float", "f32"), "float32"),
        "bf16": "bfloat16",
    },
    "quantize": {
        **dict.fromkeys(("bitsandbytes-nf4", "bnb-nf4"), "nf4"),
        **dict.fromkeys(("bitsandbytes-fp4", "bnb-fp4"), "fp4"),
        **dict.fromkeys(("bitsandbytes", "bnb-int8"), "int8"),
        **dict.fromkeys(("gptq_marlin", "auto_gptq"), "gptq"),
        **dict.fromkeys(("awq_marlin", "auto_awq"), "awq"),
    },
    "attention": {"fa2": "flash_attention_2", "fa3": "flash_attention_3", "flash": "flash_attention_2"},
    "engine": {
        **dict.fromkeys(("llamacpp", "llama-cpp", "llama-server"), "llama.cpp"),
        "text-generation-inference": "tgi",
        "hf": "transformers",
    },
    "kv_cache_dtype": {"fp8_e4m3fn": "fp8"},
    "device": {"gpu": "cuda", "rocm": "cuda"},
}
CHOICES: dict[str, Collection[str]] = {
    "engine": ENGINE_NAMES,
    "kv_cache_dtype": (
        *("auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2", "nvfp4"),
        *("f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"),
    ),
    "dtype": ("auto", "float16", "bfloat16", "float32"),
    "quantize": (
        *("nf4", "fp4", "int8", "gptq", "awq", "fp8", "mxfp4", "compressed-tensors", "fbgemm_fp8", "hqq", "aqlm"),
        *("eetq", "torchao", "auto-round", "quark", "nvfp4", "exl2", "marlin", "modelopt", "moe_wna16", "gguf"),
    ),
    "attention": (
        *("auto", "sdpa", "eager", "flex_attention", "flash_attention_2", "flash_attention_3", "flash_attention_4"),
        *("flashinfer", "xformers", "triton", "paged", "flashdecoding"),
    ),
    "device": ("auto", "cuda", "cpu", "mps"),
    "depth": DEPTHS,
    "fail_on": ("fail", "warn"),
}
TOKEN_COUNTS = ("max_total_tokens", "max_input_tokens")
HUB_PAGE = re.compile(r"^(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/([^/]+/[^/?#]+)/?$")
GGUF_ID = re.compile(r"\.gguf$|^[\w.-]+/[\w.-]+(:[\w.-]+|[-_]gguf)$", re.I)
DERIVED = ("launch", "options", "companions")
SETTINGS = tuple(name for name in Request.__struct_fields__ if name not in DERIVED)
TEXTS = ("python", "revision", "engine_version", "machine", "gpu", "driver", "url", "api_key_env")
PLACES = ("machine", "gpu", "url")
NEEDS = {"driver": "gpu", "api_key_env": "url", "revision": "model_id"}


def make_request(
    settings: Mapping[str, Any],
    command: Sequence[str] = (),
    defaults: Mapping[str, Any] | None = None,
    host: Target | None = None,
) -> Request:
    """`defaults` are a config file's, and give way to everything else."""
    env = (host or Target.here()).env
    engine = settings.get("engine") or (None if command and engine_of(command) else (defaults or {}).get("engine"))
    engine = _choice("engine", str(engine)) if engine else None
    if command:
        started = read_launch(command, engine, env)
    else:
        engine = engine or _engine_for(str(settings.get("model_id") or (defaults or {}).get("model_id") or ""))
        started = {"engine": engine, **read_environment(engine, env)}
    fallback, given = tidied(defaults or {}, started["engine"]), tidied(settings, started["engine"])
    if command:
        started = _reconciled(started, given)
    if given.keys() & set(PLACES):  # another place, so the config's own, and what goes with it, give way
        fallback = {name: value for name, value in fallback.items() if name not in (*PLACES, "driver", "depth")}
    merged = fallback | started | given
    merged["ignore"] = [*fallback.get("ignore", ()), *given.get("ignore", ())]
    is_elsewhere = "machine" in merged or "gpu" in merged
    merged["assume_idle"] = merged.get("assume_idle", False) or is_elsewhere
    runs = "model_id" in merged or "url" in merged
    merged.setdefault("depth", "static" if merged["assume_idle"] else "warmup" if runs else "probe")
    return validated(merged)


def _engine_for(model_id: str) -> str:
    folder = Path(model_id or "-").expanduser()
    holds_gguf = os.path.isdir(folder) and not os.path.exists(folder / "config.json") and any(folder.glob("*.gguf"))
    return "llama.cpp" if holds_gguf or (GGUF_ID.search(model_id) and not os.path.isdir(folder)) else "transformers"


def _reconciled(started: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Judging other settings than the command's would pass a deploy that nobody is going to start."""
    for name in (started.keys() & given.keys()) - {"model_id", "engine_version"}:
        if str(started[name]) != str(given[name]) and started[name] != given[name]:
            raise UsageError(f"{flag(name)} is {given[name]}, but the launch command sets {started[name]}.")
    if "model_id" in started and given.get("model_id", started["model_id"]) != started["model_id"]:
        return started | {"launch": replace(started["launch"], model=started["model_id"])}
    return started


def validated(settings: dict[str, Any]) -> Request:
    for name, needed in NEEDS.items():
        if settings.get(name) and not settings.get(needed):
            raise UsageError(f"{flag(name)} needs {flag(needed)}.")
    if settings["depth"] == "warmup" and not (settings.get("model_id") or settings.get("url")):
        raise UsageError("--depth warmup needs --model-id.")
    places = [flag(name) for name in PLACES if settings.get(name)]
    if len(places) > 1:
        raise UsageError(f"{places[0]} and {places[1]} contradict each other.")
    if places and settings["depth"] != (depth := "warmup" if settings.get("url") else "static"):
        raise UsageError(f"{places[0]} works at depth {depth} only.")
    if settings.get("url") and not re.fullmatch(
        r"https?://([^/\s]*@)?([\w.-]+|\[[\da-f:]+\])(:\d{1,5})?(/[\w./%~-]*)?", settings["url"]
    ):
        raise UsageError("--url must be an address such as http://localhost:8000, with no query.")
    if settings.get("url") and settings.get("launch"):
        raise UsageError("--url questions a server that is running, so it takes no launch command.")
    try:
        return msgspec.convert(settings, Request, strict=False)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        name = re.split(r"\W", place)[0]
        raise UsageError(f"{flag(name)}: {settings.get(name)!r} is not valid. {problem.replace('`', '')}.") from error


def tidied(settings: Mapping[str, Any], engine: str) -> dict[str, Any]:
    return {name: _tidy(name, value, engine) for name, value in settings.items() if value is not None}


def _tidy(name: str, value: Any, engine: str) -> Any:
    if name not in SETTINGS:
        raise UsageError(f"There is no setting called {name}.{did_you_mean(name, SETTINGS)}")
    if str(value).strip() == "":
        raise UsageError(f"{flag(name)} is empty. If it comes from a variable, that variable is not set.")
    if name in CHOICES:
        return _choice(name, flag_table(engine).values.get(name, {}).get(str(value), str(value)))
    if name in TOKEN_COUNTS and isinstance(value, str):
        try:
            return scaled_count(value)
        except ValueError:
            raise UsageError(f"{flag(name)}: {value!r} is not a number of tokens, such as 4096 or 8k.") from None
    if name == "model_id":
        return HUB_PAGE.sub(r"\1", str(value).strip())
    if name == "ignore":
        return [
            each.strip()
            for entry in (value if isinstance(value, list | tuple) else [value])
            for each in str(entry).split(",")
        ]
    if name == "engine_version" and not release(str(value).removeprefix("b")):
        raise UsageError(f"--engine-version: {value!r} is not a version, such as 0.11.0.")
    return str(value) if name in TEXTS else value


def _choice(name: str, value: str) -> str | None:
    def plain(word: str) -> str:
        return word.strip().lower().replace("_", "-").removeprefix("torch.")

    known = {choice: choice for choice in CHOICES[name]} | SPELLINGS.get(name, {})
    if name == "quantize" and plain(value) in ("none", "auto"):
        return None
    if found := next((choice for spelling, choice in known.items() if plain(spelling) == plain(value)), None):
        return found
    raise UsageError(f"{flag(name)}: {value!r} is not one of {', '.join(CHOICES[name])}.{did_you_mean(value, known)}")
