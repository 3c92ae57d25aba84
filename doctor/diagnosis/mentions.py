"""The engine, settings and hardware that a log mentions, and the command that would check them."""

import re
import shlex
from collections.abc import Iterator

from doctor.config.settings import SETTINGS, flag_of
from doctor.diagnosis.tables import EngineLogs, engine_logs
from doctor.engines.registry import engine_named
from doctor.facts.base import release

_VALUE = r"([\w/~.][\w/~.:@+-]{0,300})"
# The settings to look for, and what a value of each looks like.
_VALID = {
    "model_id": r".+",
    "revision": r".+",
    "quantize": r"(?a)(awq|gptq|marlin|bitsandbytes|eetq|exl2|compressed|modelopt|gguf|\w*(fp|nf|int|wna)\d)[\w-]*",
    "dtype": r"b?float(16|32)|half|bf16|fp(16|32)",
    "max_total_tokens": r"[1-9]\d*",
    "max_input_tokens": r"[1-9]\d*",
    "num_shard": r"[1-9]\d*",
    "kv_cache_dtype": r".+",
    "gpu_memory_utilization": r"0?\.\d+",
}
_UNSET = ("none", "null", "auto", "some")
_TRUSTED = re.compile(r"""(?<!pass )--trust-remote-code\b|(?<!`)trust_remote_code['"]?(?:=|: | = )[Tt]rue(?!`)""")

HARDWARE = {
    "GPU": (
        r"\|\s+\d+\s{2}((?:NVIDIA|Tesla|Quadro|GeForce|GRID|TITAN) [\w .-]{1,40}?)\s+(?:On|Off|WDDM|TCC)\b",
        r"\| +\d+ (NVIDIA [\w .-]{1,40}?) (?:On|Off)\b",
        r"(?:Device|GPU) \d+: ((?:NVIDIA|Tesla|Quadro|AMD) [\w .-]{1,50})",
        r"Your ([\w .-]{1,50}) GPU has compute",
        r"\b((?:NVIDIA|Tesla|Quadro) [\w .-]{1,50}) with CUDA capability",
        r"\b((?:(?:RTX|GTX) ?A?\d{3,4}(?: Ti)?|(?i:Titan RTX)|[AHVB][12]00|A10G|L40S?|Tesla [A-Z]\d+)(?: \d\d ?GB)?)\b",
    ),
    "GPU memory": (r"\d+MiB / +(\d+MiB)", r"total capac\w+ of ([\d.]+ GiB)"),
    "compute capability": (r"(?:has|,) compute capability (\d+\.\d)", r"with CUDA capability (sm_\d+)"),
    "gfx target": (r"(?:GPU arch ?: |Device \d+: AMD .{1,50}, |amdhsa--)(gfx[\da-f]{3,4})\b",),
    "ROCm": (r"ROCM used to build PyTorch\s{0,40}: (\d+\.\d+)",),
    "driver": (r"(?i:driver version)\s{0,40}: (\d{3}\.[\d.]*\d)",),
    "CUDA": (r"CUDA Version: (\d+\.\d+)", r"CUDA used to build PyTorch\s{0,40}: (\d+\.\d+)"),
    "CPU": (
        r"Model name: +(\S.{0,70})",
        r"(Intel\(R\) [\w()+ -]{1,50}(?:@ [\d.]+GHz)?|AMD (?:EPYC|Ryzen)[\w -]{1,40})",
    ),
    "torch": (r"(?:PyTorch version\s{0,40}: |\btorch(?:==| +))(\d\.\d+\.\d+(?:\+\w+)?)",),
    "transformers": (r"\btransformers(?:==| +|` version: )(\d\.\d+\.\d+)",),
}


def engine(text: str) -> str | None:
    ranked = sorted(engine_logs().items(), key=lambda item: (item[1].lends_kernels, not item[1].embeds_another))
    return next((name for name, logs in ranked if re.search(logs.mentions, text)), None)


def least_version(name: str, text: str) -> tuple[int, ...] | None:
    """Gives an engine's version, or the least that it can be. It is None when the log gives no sign."""
    logs = engine_logs()[name]
    hinted = (release(version) for version, sign in logs.signs_of_release.items() if re.search(sign, text))
    return release(_first(text, logs.version)) or max(hinted, default=None)


def hardware(text: str) -> dict[str, str]:
    images = "|".join([r"nvcr\.io/nvidia/[a-z-]{1,60}", *(logs.image for logs in engine_logs().values())])
    sought = HARDWARE | {"image": (rf"\b((?:{images}):[\w.-]{{0,60}}\w)",)}
    found = {name: value for name, patterns in sought.items() if (value := _first(text, *patterns))}
    if name := engine(text):
        found["engine"] = f"{name} {_first(text, engine_logs()[name].version) or ''}".strip()
    return found


def check_command(text: str) -> str:
    serving = engine(text)
    candidates = {name: logs for name, logs in engine_logs().items() if serving in (None, name)}
    words = ["llmdoctor", "check", *(["--engine", serving] if serving else [])]
    for setting in _VALID:
        if value := _setting(text, setting, candidates):
            words += [flag_of(setting), value]
    return shlex.join([*words, *(["--trust-remote-code"] if _TRUSTED.search(text) else [])])


def _names(setting: str, engines: dict[str, EngineLogs]) -> list[str]:
    """Lists what those engines call a setting, the most telling first."""
    names = []
    for name, logs in engines.items():
        flag = engine_named(name).command_line.settings.get(setting)
        spellings = [each for each in flag.spellings if each.startswith("--")] if flag else []
        names += [each.removeprefix("--").replace("-", "_") for each in spellings]
        names += logs.setting_names.get(setting, ())
    if setting == "model_id":  # a client's script names it too
        names = sorted([*names, setting, *SETTINGS[setting].aliases], key=lambda name: name == "model")
    return list(dict.fromkeys(names))


def _patterns(setting: str, names: list[str], engines: dict[str, EngineLogs]) -> Iterator[str]:
    """Yields a setting's patterns. Flags come before a dump of arguments, which may show defaults or another run."""
    yield from (rf"""--{name.replace("_", "[-_]")}(?:=| +)['"]?{_VALUE}""" for name in names)
    if setting == "model_id":
        # A bare `model = ...` is source code, and `model: ...` is prose.
        yield from (rf"""\b{name}['"]?(?:: |=| = )['"]{_VALUE}""" for name in names)
        yield from (rf"(?:{logs.before_model}) '?{_VALUE}" for logs in engines.values())
    else:
        yield from (rf"""\b{name}['"]?(?:: | *= *)(?:Some\(\s*)?['"]?(?:torch\.)?{_VALUE}""" for name in names)


def _setting(text: str, setting: str, engines: dict[str, EngineLogs]) -> str | None:
    names = _names(setting, engines)
    for pattern in _patterns(setting, names, engines):
        for found in re.finditer(pattern, text):
            value = found[1].rstrip(".:")
            value = _launcher_spelling(value) if setting in ("quantize", "dtype") else value
            if _is_plausible(value, names) and re.fullmatch(_VALID[setting], value):
                return value
    return None


def _is_plausible(value: str, names: list[str]) -> bool:
    is_variable = value in names or value.startswith(("self.", "args.", "config."))
    return value.lower() not in _UNSET and "://" not in value and not is_variable


def _launcher_spelling(value: str) -> str:
    """Respells the names that a program in Rust prints: BitsandbytesNF4, CompressedTensors, BFloat16."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "-", value).lower()


def _first(text: str, *patterns: str) -> str | None:
    found = next(filter(None, (re.search(pattern, text) for pattern in patterns)), None)
    return " ".join("".join(filter(str.isprintable, found[1])).split()) if found else None
