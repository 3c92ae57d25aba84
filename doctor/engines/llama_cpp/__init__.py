"""llama.cpp's server. Rules are from its README, and from loads with the build at commit 3c585b3."""

import re
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from doctor.engines import rules
from doctor.engines.base import Engine
from doctor.engines.deploy import Deploy
from doctor.engines.llama_cpp.memory import CACHE_BYTES, cache_types, with_memory
from doctor.engines.loading import loaded_by
from doctor.engines.rules import refusal
from doctor.facts import Device, Finding, Gpu, Level, Plan, Quantization, passed
from doctor.launch.flags import flag_table, uses

BACKENDS = {"cuda": ("cuda", "vulkan"), "rocm": ("hip", "vulkan")}
QUANTIZED_BLOCK = 32


class LlamaCpp(Engine):
    name = "llama.cpp"
    module = None
    program = "llama-server"
    savings = (
        ({"kv_cache_dtype": "q8_0", "value_cache_dtype": "q8_0"},),
        tuple({"gpu_layers": count} for count in (*range(128, 40, -8), *range(40, -1, -2))),
    )

    def plan(self, deploy: Deploy) -> Plan:
        request, shape = deploy.request, deploy.shape
        stays_on_cpu = deploy.option("gpu_layers") == 0 or deploy.option("devices") == "none"
        wants_gpu = deploy.option("gpu_layers", -1) > 0 and _is_cuda_build(deploy)
        device = "cpu" if stays_on_cpu else deploy.device(serves_on_cpu=not wants_gpu)
        gpus = _chosen_gpus(deploy, device)
        tokens = request.max_total_tokens or (shape.context if shape else None) or 4096
        loaded = loaded_by(["*"], deploy.stack)
        plan = replace(
            self.outline(deploy, device, request.num_shard or max(len(gpus), 1)),
            uses_torch=False,
            chooses_cpu=stays_on_cpu,
            gpus=gpus or deploy.gpus(device)[:1],
            cuda_runtime=_cuda_runtime(deploy),
            quantization=Quantization(method=deploy.stored_method) if deploy.stored_method else None,
            kv_cache_dtype="/".join(dict.fromkeys(cache_types(deploy))),
            max_total_tokens=tokens,
            max_input_tokens=request.max_input_tokens or tokens,
            context_enforced=False,  # it caps each slot at the model's length
            context_limit=shape.context * max(deploy.option("slots", 1), 1) if shape and shape.context else None,
            implied=_implied(deploy),
            libraries=loaded,
            launched=loaded,
        )
        plan = replace(plan, objections=tuple(_objections(deploy, plan)))
        return with_memory(deploy, plan) if deploy.model and deploy.model.is_gguf else plan


def _implied(deploy: Deploy) -> dict[str, Any]:
    keys, values = cache_types(deploy)
    types = {"kv_cache_dtype": keys, "value_cache_dtype": values} if deploy.request.kv_cache_dtype != "auto" else {}
    return types | ({"gpu_layers": 0} if deploy.request.device == "cpu" else {})


def _is_cuda_build(deploy: Deploy) -> bool:
    return any(library.gpu_code or "ggml-cuda" in library.name for library in deploy.stack.libraries)


def _has_backend(deploy: Deploy, device: str) -> bool:
    """A build that is linked statically shows its back ends through the libraries that they need."""
    names = " ".join(library.name for library in deploy.stack.libraries)
    is_split = "libggml" in names
    has_it = any(f"ggml-{backend}" in names for backend in BACKENDS.get(device, ()))
    return not is_split or has_it or device not in BACKENDS or _is_cuda_build(deploy)


def _cuda_runtime(deploy: Deploy) -> Level | None:
    names = (name for library in deploy.stack.libraries for name in library.needs)
    found = next(filter(None, (re.match(r"libcudart\.so\.(\d+)", name) for name in names)), None)
    return (int(found[1]), 0) if found else None


def _chosen_gpus(deploy: Deploy, device: Device) -> tuple[Gpu, ...]:
    gpus = deploy.gpus(device)
    if listed := deploy.option("devices"):
        gpus = tuple(gpus[int(number)] for number in re.findall(r"\d+", listed) if int(number) < len(gpus))
    if deploy.option("split_mode") == "none":
        gpus = gpus[deploy.option("main_gpu", 0) :][:1]
    return gpus[: deploy.request.num_shard]


def _objections(deploy: Deploy, plan: Plan) -> Iterator[Finding]:
    model, shape = deploy.model, deploy.shape
    yield from rules.length_objections(deploy)
    yield from rules.unsupported_settings(deploy, "dtype", "attention", "gpu_memory_utilization")
    if plan.gpus and not _has_backend(deploy, plan.device):
        summary = "This build of llama.cpp has no back end for the GPU, and will run on the CPU without a word"
        yield refusal("gpu.visible", summary, fix="Install a GPU build, or pass --n-gpu-layers 0 if the CPU is meant.")
    if len(re.findall(r"\d+", deploy.option("devices", ""))) > len(_chosen_gpus(deploy, plan.device)) and plan.gpus:
        yield refusal(
            "engine.flags", f"--device {deploy.option('devices')} names a GPU that is not here", fix="Correct it."
        )
    arguments = deploy.request.launch.arguments if deploy.request.launch else ()
    if "--fit" in deploy.installed.flags and any(
        use.name == "flash" and not use.values for use in uses(arguments, flag_table("llama.cpp"))
    ):
        yield refusal("engine.flags", "--flash-attn needs a value in this build", fix="Write `--flash-attn on`.")
    keys, values = cache_types(deploy)
    if unknown := [name for name in (keys, values) if name not in CACHE_BYTES]:
        yield refusal("engine.flags", f"llama.cpp has no {unknown[0]} cache", fix="Use q8_0, or leave it out.")
    elif CACHE_BYTES[values] < 2 and deploy.option("flash") is False:
        yield refusal("engine.flags", "A quantized V cache needs flash attention", fix="Leave out --flash-attn off.")
    elif shape and shape.head_dim % QUANTIZED_BLOCK and min(CACHE_BYTES[keys], CACHE_BYTES[values]) < 2:
        summary = (
            f"A quantized cache needs heads in blocks of {QUANTIZED_BLOCK}, and these have {shape.head_dim} values"
        )
        yield refusal("engine.flags", summary, fix="Leave the cache types at f16.")
    if model and model.tensors and not model.is_gguf:
        fix = "Name a GGUF file, or convert this checkpoint with llama.cpp's convert_hf_to_gguf.py."
        yield refusal("quant.checkpoint", "llama.cpp loads GGUF files only", fix=fix)
    elif shape and model and model.implementation:
        if model.implementation.known:
            yield passed(f"This build knows {shape.model_type}", id="model.architecture")
        else:
            summary = f"This build of llama.cpp does not know the architecture {shape.model_type}"
            yield refusal("model.architecture", summary, fix="Upgrade llama.cpp.")
