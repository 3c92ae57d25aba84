"""The engine, settings and hardware that a log mentions, and the command that would check them."""

import re
import shlex

from doctor.facts.base import release

ENGINES = {
    "tgi": r"text[-_]generation[-_](?:launcher|server|router|inference|client)|--max-batch-prefill-tokens",
    "sglang": r"(?i:sglang)|server_args=ServerArgs|--mem-fraction-static",
    "vllm": r"(?i:\bvllm\b)|EngineCore|Engine core",
    "llama.cpp": r"llama[-_](?:server|cli|model_load)|\bggml_|\bgguf_init",
}
VERSIONS = {
    "tgi": r"text-generation-(?:inference:|launcher |server )v?(\d+\.\d+(?:\.\d+)?)",
    "sglang": r"sglang(?::v|: |==)(\d+\.\d+[\w.]*)",
    "vllm": r"(?:LLM engine \(v|vLLM API server version |vllm-openai:v|vLLM Version\s{0,40}: )(\d+\.\d+[\w.]*)",
    "llama.cpp": r"\b(?:build|version): b?(\d{3,6})\b",
}
# Launcher options and interpreters that no TGI before 1.2 had.
_RECENT_TGI = re.compile(r"max_input_tokens|cuda_graphs|python3\.1\d/site-packages/text_generation_server")

_VALUE = r"([\w/~.][\w/~.:@+-]{0,300})"
# The `check` option, then the engines' names for it, the most telling first.
SETTINGS = {
    "--model-id": ("model_id", "model_path", "model_tag", "model", "hf_repo"),
    "--revision": ("revision",),
    "--quantize": ("quantize", "quantization"),
    "--dtype": ("dtype",),
    "--max-total-tokens": ("max_model_len", "context_length", "ctx_size", "max_total_tokens", "max_seq_len", "n_ctx"),
    "--max-input-tokens": ("max_input_tokens", "max_input_length"),
    "--num-shard": ("num_shard", "tensor_parallel_size", "tp_size", "tp"),
    "--kv-cache-dtype": ("kv_cache_dtype",),
    "--gpu-memory-utilization": ("gpu_memory_utilization", "mem_fraction_static", "cuda_memory_fraction"),
}
_VALID = {
    "--quantize": r"(?a)(awq|gptq|marlin|bitsandbytes|eetq|exl2|compressed|modelopt|gguf|\w*(fp|nf|int|wna)\d)[\w-]*",
    "--dtype": r"b?float(16|32)|half|bf16|fp(16|32)",
    "--max-total-tokens": r"[1-9]\d*",
    "--max-input-tokens": r"[1-9]\d*",
    "--num-shard": r"[1-9]\d*",
    "--gpu-memory-utilization": r"0?\.\d+",
}
_UNSET = ("none", "null", "auto", "some")
_MODEL_ELSEWHERE = (
    rf"(?:vllm serve|llama-(?:server|cli)\b.{{0,200}}? -(?:m|hf)|loading model|download process for) '?{_VALUE}"
)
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
    "driver": (r"(?i:driver version)\s{0,40}: (\d{3}\.[\d.]*\d)",),
    "CUDA": (r"CUDA Version: (\d+\.\d+)", r"CUDA used to build PyTorch\s{0,40}: (\d+\.\d+)"),
    "CPU": (
        r"Model name: +(\S.{0,70})",
        r"(Intel\(R\) [\w()+ -]{1,50}(?:@ [\d.]+GHz)?|AMD (?:EPYC|Ryzen)[\w -]{1,40})",
    ),
    "image": (
        r"\b((?:ghcr\.io/(?:huggingface|ggml-org|ggerganov)|vllm|lmsysorg|nvcr\.io/nvidia)"
        r"/[a-z-]{1,60}(?:\.cpp)?:[\w.-]{0,60}\w)",
    ),
    "torch": (r"(?:PyTorch version\s{0,40}: |\btorch(?:==| +))(\d\.\d+\.\d+(?:\+\w+)?)",),
    "transformers": (r"\btransformers(?:==| +|` version: )(\d\.\d+\.\d+)",),
}


def engine(text: str) -> str | None:
    """TGI and SGLang borrow vLLM's kernels, so their logs may name vLLM too."""
    return next((name for name, pattern in ENGINES.items() if re.search(pattern, text)), None)


def tgi_version(text: str) -> tuple[int, ...]:
    """The version, or the least that it can be. Empty when the log gives no sign."""
    return release(_first(text, VERSIONS["tgi"])) or ((1, 2) if _RECENT_TGI.search(text) else ())


def hardware(text: str) -> dict[str, str]:
    found = {name: value for name, patterns in HARDWARE.items() if (value := _first(text, *patterns))}
    if name := engine(text):
        found["engine"] = f"{name} {_first(text, VERSIONS[name]) or ''}".strip()
    return found


def check_command(text: str) -> str:
    serving = engine(text)
    words = ["llmdoctor", "check", *(["--engine", serving] if serving else [])]
    for option, names in SETTINGS.items():
        # SGLang's max_total_tokens is its whole cache, not one sequence.
        usable = [name for name in names if (serving, name) != ("sglang", "max_total_tokens")]
        if value := _setting(text, option, usable):
            words += [option, value]
    return shlex.join([*words, *(["--trust-remote-code"] if _TRUSTED.search(text) else [])])


def _setting(text: str, option: str, names: list[str]) -> str | None:
    """A command line counts before a dump of arguments, which may show defaults or another run."""
    flags = [rf"""--{name.replace("_", "[-_]")}(?:=| +)['"]?{_VALUE}""" for name in names]
    dumps = [rf"""\b{name}['"]?(?:: | *= *)(?:Some\(\s*)?['"]?(?:torch\.)?{_VALUE}""" for name in names]
    if option == "--model-id":
        # A bare `model = ...` is source code, and `model: ...` is prose.
        dumps = [rf"""\b{name}['"]?(?:: |=| = )['"]{_VALUE}""" for name in names] + [_MODEL_ELSEWHERE]
    for pattern in (*flags, *dumps):
        for found in re.finditer(pattern, text):
            value = found[1].rstrip(".:")
            value = _launcher_spelling(value) if option in ("--quantize", "--dtype") else value
            if _is_plausible(option, value):
                return value
    return None


def _is_plausible(option: str, value: str) -> bool:
    is_variable = value in SETTINGS[option] or value.startswith(("self.", "args.", "config."))
    is_set = value.lower() not in _UNSET and "://" not in value
    return is_set and not is_variable and bool(re.fullmatch(_VALID.get(option, ".+"), value))


def _launcher_spelling(value: str) -> str:
    """TGI prints its Rust names: BitsandbytesNF4, CompressedTensors, BFloat16."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "-", value).lower()


def _first(text: str, *patterns: str) -> str | None:
    found = next(filter(None, (re.search(pattern, text) for pattern in patterns)), None)
    return " ".join("".join(filter(str.isprintable, found[1])).split()) if found else None
