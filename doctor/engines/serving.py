"""What the engines with a paged cache hold on each GPU: vLLM, SGLang and TGI."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from doctor.engines.deploy import Deploy
from doctor.facts import GIB, Finding, Fix, Gpu, Model, Plan, Quantization, Requirement, Shape, Stack, warned
from doctor.memory import overhead
from doctor.memory.budget import free_on, free_ram
from doctor.memory.kv_cache import CacheCost, cache_cost
from doctor.memory.sharding import Stage, stage_of, weights_on
from doctor.memory.weights import DTYPE_BYTES, Held, Holding, Role, held_weights

FP8_CACHE = ({"kv_cache_dtype": "fp8"},)
PROCESS_BYTES = 2 * GIB
CACHE_BYTES = {**DTYPE_BYTES, "bf16": 2, "fp8": 1, "fp8_e4m3": 1, "fp8_e5m2": 1, "fp8_inc": 1, "nvfp4": 9 / 16}
MXFP4_TILES = (256, 128)  # experts are padded to them, along the hidden and the intermediate width


@dataclass(frozen=True)
class Share:
    """One device, and what the model puts on it."""

    gpu: Gpu | None
    label: str
    total: int
    free: int
    stage: Stage
    weights: float
    offloaded: float
    cache: CacheCost


def cache_dtype(deploy: Deploy) -> str | None:
    return None if deploy.request.kv_cache_dtype == "auto" else deploy.request.kv_cache_dtype


def shares(
    deploy: Deploy,
    plan: Plan,
    *,
    window_slack: int | None = None,
    keeps_latents: bool = True,
    lora: tuple[int, int] = (0, 0),
) -> Iterator[Share]:
    """`lora` is the highest rank and the number of slots."""
    model, shape, idle = deploy.model, deploy.shape, deploy.request.assume_idle
    if model is None or shape is None or not model.tensors or model.is_gguf:
        return
    element, tensor = DTYPE_BYTES[plan.dtype], plan.tensor_parallel
    cache_element = CACHE_BYTES.get(plan.kv_cache_dtype or "", element)
    held = _held(model, shape, plan.dtype, plan.quantization)
    drafts = [(draft, draft.shape) for draft in deploy.companions("draft") if draft.shape]
    devices: list[Gpu | None] = [None] if plan.device == "cpu" else [gpu for gpu in plan.gpus if gpu.total_bytes]
    for rank, gpu in enumerate(devices):
        stage = stage_of(rank, shape, plan, deploy.option("pipeline", 1))
        own = weights_on(stage, held, shape)
        movable = weights_on(stage, [item for item in held if item.group.indices], shape)
        offloaded = min(deploy.option("offload_gib", 0) * GIB, movable) if gpu else 0
        extras = overhead.rotary_table(shape, element)
        extras += overhead.lora_slots(shape, len(stage.layers), *lora, element, tensor)
        cache = cache_cost(
            shape,
            cache_element,
            layers=stage.kinds(shape),
            tensor_parallel=plan.attention_parallel,
            keeps_latents=keeps_latents,
            window_slack=window_slack,
        )
        for draft, figures in drafts if stage.is_last else ():
            stored = Quantization(method=draft.quantization.method) if draft.quantization else None
            extras += weights_on(stage_of(0, figures, plan), _held(draft, figures, plan.dtype, stored), figures)
            cache = cache.with_more(cache_cost(figures, cache_element, tensor_parallel=tensor).per_token)
        yield Share(
            gpu=gpu,
            label=gpu.label if gpu else "RAM",
            total=gpu.total_bytes if gpu else deploy.machine.ram.total_bytes,
            free=free_on(gpu, idle) if gpu else free_ram(deploy.machine.ram, idle),
            stage=stage,
            weights=own + extras - offloaded,
            offloaded=offloaded,
            cache=cache,
        )


def _held(model: Model, shape: Shape, dtype: str, quantization: Quantization | None) -> list[Held]:
    held = held_weights(model.tensors, shape, Holding(dtype=dtype, quantization=quantization))
    if not (quantization and quantization.method == "mxfp4" and shape.expert_intermediate):
        return held
    widths = zip((shape.hidden, shape.expert_intermediate), MXFP4_TILES, strict=True)
    padding = math.prod(math.ceil(width / tile) * tile / width for width, tile in widths)
    return [
        Held(item.group, item.role, item.count, item.bytes_each * (padding if item.role is Role.EXPERT else 1))
        for item in held
    ]


def doubts(deploy: Deploy, plan: Plan) -> Iterator[str]:
    shape = deploy.shape
    if plan.kv_cache_dtype and plan.kv_cache_dtype not in CACHE_BYTES:
        yield f"A {plan.kv_cache_dtype} cache is not modelled, and is counted at 16 bits."
    if (
        shape
        and shape.task in ("causal", "vision-language")
        and not (shape.layers and (shape.heads or shape.state_elements))
    ):
        yield "The config's layers or heads were not understood, so the cache is not counted."
    for draft in deploy.companions("draft"):
        if not draft.tensors or not draft.shape:
            yield f"The draft model {draft.id} could not be counted."
    method = str(deploy.option("speculative", {}).get("method") or deploy.option("speculation") or "ngram")
    if "ngram" not in method.lower() and method != "suffix" and not deploy.companions("draft"):
        yield f"The layers for {method} speculation are not counted."


def requirements(plan: Plan, stack: Stack) -> Iterator[Requirement]:
    yield Requirement("torch", needed_for="running the model")
    yield from (found for found in stack.transformers_requires if found.needed_for and found.package != "torch")
    if plan.bitsandbytes and plan.quantization:
        yield Requirement("bitsandbytes", needed_for=f"{plan.quantization.method} weights")


def flashinfer_objections(deploy: Deploy, plan: Plan) -> Iterator[Finding]:
    stack = deploy.stack
    prebuilt = "flashinfer-jit-cache" in stack.packages or any(
        name.startswith("flashinfer/") for name in plan.libraries
    )
    uses_it = plan.attention and plan.attention.name == "flashinfer" and "flashinfer-python" in stack.packages
    if uses_it and not prebuilt and stack.toolchain and not stack.toolchain.nvcc:
        yield warned(
            "FlashInfer compiles its kernels at start-up, and nvcc was not found",
            fix=Fix("Install flashinfer-jit-cache, or the CUDA toolkit."),
            id="triton.toolchain",
        )
