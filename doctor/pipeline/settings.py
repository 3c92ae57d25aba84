"""From settings as people spell them to a valid Request."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from doctor.errors import UsageError, did_you_mean
from doctor.facts import DEPTHS, Request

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
    "device": {"gpu": "cuda", "rocm": "cuda"},
}
CHOICES: dict[str, Collection[str]] = {
    "engine": ("transformers",),
    "dtype": ("auto", "float16", "bfloat16", "float32"),
    "quantize": (
        *("nf4", "fp4", "int8", "gptq", "awq", "fp8", "mxfp4", "compressed-tensors", "fbgemm_fp8", "hqq", "aqlm"),
        *("eetq", "torchao", "auto-round", "quark", "nvfp4"),
    ),
    "attention": (
        "auto",
        "sdpa",
        "eager",
        "flex_attention",
        "flash_attention_2",
        "flash_attention_3",
        "flash_attention_4",
    ),
    "device": ("auto", "cuda", "cpu", "mps"),
    "depth": DEPTHS,
    "fail_on": ("fail", "warn"),
}
TOKEN_COUNTS = ("max_total_tokens", "max_input_tokens")
MULTIPLIERS = {"": 1, "k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}  # as vLLM reads them
HUB_PAGE = re.compile(r"^(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/([^/]+/[^/?#]+)/?$")


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def make_request(settings: Mapping[str, Any]) -> Request:
    given = {name: _tidy(name, value) for name, value in settings.items() if value is not None}
    if given.get("model_id") == "":
        raise UsageError("--model-id is empty. If it comes from a variable, that variable is not set.")
    given.setdefault("depth", "warmup" if "model_id" in given else "probe")
    if "model_id" not in given and (given["depth"] == "warmup" or "revision" in given):
        raise UsageError(f"{'--revision' if 'revision' in given else '--depth warmup'} needs --model-id.")
    try:
        return msgspec.convert(given, Request, strict=False)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        name = re.split(r"\W", place)[0]
        raise UsageError(f"{flag(name)}: {settings.get(name)!r} is not valid. {problem.replace('`', '')}.") from error


def _tidy(name: str, value: Any) -> Any:
    if name not in Request.__struct_fields__:
        raise UsageError(f"There is no setting called {name}.{did_you_mean(name, Request.__struct_fields__)}")
    if name in CHOICES:
        return _choice(name, str(value))
    if name in TOKEN_COUNTS and isinstance(value, str):
        return token_count(value, flag(name))
    if name == "model_id":
        return HUB_PAGE.sub(r"\1", str(value).strip())
    if name == "ignore" and isinstance(value, str):
        return [value]
    return str(value) if name in ("python", "revision") else value


def _choice(name: str, value: str) -> str | None:
    def plain(word: str) -> str:
        return word.strip().lower().replace("_", "-").removeprefix("torch.")

    known = {choice: choice for choice in CHOICES[name]} | SPELLINGS.get(name, {})
    if name == "quantize" and plain(value) in ("none", "auto"):
        return None
    if found := next((choice for spelling, choice in known.items() if plain(spelling) == plain(value)), None):
        return found
    raise UsageError(f"{flag(name)}: {value!r} is not one of {', '.join(CHOICES[name])}.{did_you_mean(value, known)}")


def token_count(text: str, option: str) -> int:
    found = re.fullmatch(r"(\d+)()|(\d+(?:\.\d+)?)([kKmM])", text.strip().replace("_", ""))
    if not found:
        raise UsageError(f"{option}: {text!r} is not a number of tokens, such as 4096 or 8k.")
    return int(found[1] or float(found[3]) * MULTIPLIERS[found[4]])
