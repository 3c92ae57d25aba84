"""transformers' `from_pretrained` and `generate`. Rules are from its source at 4.57.1 and 5.27.1."""

from collections.abc import Iterator

from msgspec.structs import replace

from doctor.engines import bitsandbytes
from doctor.engines.base import Engine
from doctor.engines.deploy import Deploy
from doctor.engines.loading import with_libraries
from doctor.engines.rules import FLASH, length_objections, model_objections, unsupported_settings
from doctor.facts import (
    BITSANDBYTES_METHODS,
    GIB,
    MIB,
    Attention,
    Compiles,
    Finding,
    Fix,
    Implementation,
    Limits,
    MemoryBudget,
    Model,
    Plan,
    Quantization,
    Request,
    Requirement,
    Shape,
    Stack,
    counted,
    dotted,
    failed,
    release,
    warned,
)
from doctor.memory.budget import budget, free_on, free_ram
from doctor.memory.kv_cache import cache_cost
from doctor.memory.weights import DTYPE_BYTES, Held, Holding, Role, held_weights, total_bytes

DEFAULT_TOKENS = 2048
AT_LOAD = (*BITSANDBYTES_METHODS, "fp8", "mxfp4")
ATTENTION = {
    "eager": Limits(),
    "sdpa": Limits(),
    "flex_attention": Limits(),
    "flash_attention_2": FLASH,
    "flash_attention_3": replace(FLASH, devices=("cuda",)),
    "flash_attention_4": replace(FLASH, devices=("cuda",), min_capability=(9, 0)),
}
FLASH_PACKAGES = {
    "flash_attention_2": "flash-attn",
    "flash_attention_3": "flash-attn-3",
    "flash_attention_4": "flash-attn-4",
}
FLASH_LIBRARIES = {"flash_attention_2": ("flash_attn_2_cuda.*",), "flash_attention_3": ("flash_attn_3*",)}
QUANTIZATION_LIMITS = {
    **dict.fromkeys(BITSANDBYTES_METHODS, bitsandbytes.LIMITS),
    "fp8": Limits(devices=("cuda", "rocm"), min_capability=(8, 9)),
    "fbgemm_fp8": Limits(devices=("cuda",), min_capability=(9, 0)),
    "mxfp4": Limits(devices=("cuda", "rocm", "cpu"), min_capability=(7, 5)),
}
# torch and transformers once imported, and a CUDA context with cuBLAS's workspace.
PROCESS_BYTES = 600 * MIB
CUDA_CONTEXT_BYTES = 600 * MIB
CUDA_PROCESS_BYTES = 2 * GIB


class Transformers(Engine):
    name = module = "transformers"

    script = "transformers"

    def plan(self, deploy: Deploy) -> Plan:
        request, stack, model, shape = deploy.request, deploy.stack, deploy.model, deploy.shape
        plan = self.outline(deploy, deploy.device(), request.num_shard or 1)
        usual = min(DEFAULT_TOKENS, plan.context_limit or DEFAULT_TOKENS)
        tokens = request.max_total_tokens or max(usual, request.max_input_tokens or 0)
        plan = replace(
            plan,
            engine_version=dotted(deploy.version),
            engine_installed=self.name in stack.engines,
            dtype=request.dtype if request.dtype != "auto" else shape.dtype if shape else "float32",
            emulates_bfloat16=True,
            attention=_attention(request, model),
            max_total_tokens=tokens,
            max_input_tokens=request.max_input_tokens or tokens,
            batch_size=request.batch_size or 1,
            host_ram_bytes=CUDA_PROCESS_BYTES if plan.device in ("cuda", "rocm") else 0,
        )
        plan = replace(plan, quantization=_quantization(request, plan, stack, model))
        plan = with_libraries(replace(plan, compiles=_compiles(plan)), deploy, _kernel_libraries(plan))
        plan = replace(
            plan, requirements=tuple(_requirements(plan, stack, model)), objections=tuple(_objections(deploy, plan))
        )
        if model is None or shape is None or not model.tensors or len(plan.gpus) < plan.gpus_needed:
            return plan
        assumptions = [
            f"transformers reserves nothing ahead, so memory is judged for {counted(plan.batch_size, 'sequence')}"
            f" of {tokens:,} tokens."
        ]
        if () < deploy.version < (5,) and request.dtype == "auto" and plan.dtype != "float32":
            assumptions.append('Your code must ask for the dtype "auto": without one, transformers 4 loads float32.')
        return replace(plan, memory=_memory(deploy, plan, model, shape), assumptions=tuple(assumptions))


def _compiles(plan: Plan) -> Compiles | None:
    quantization = plan.quantization
    if plan.device not in ("cuda", "rocm"):
        return None
    if quantization and quantization.method in ("fp8", "mxfp4") and not quantization.dequantized_because:
        return Compiles(f"its {quantization.method} kernels")
    if quantization and quantization.method in ("awq", "gptq"):
        return Compiles(f"some {quantization.method} kernels", certain=False)
    return Compiles("flex_attention") if plan.attention and plan.attention.name == "flex_attention" else None


def _attention(request: Request, model: Model | None) -> Attention:
    name = request.attention
    if name == "auto":
        implementation = model.implementation if model else None
        name = "eager" if implementation and implementation.sdpa is False else "sdpa"
    return Attention(name, ATTENTION.get(name, Limits()))


def _quantization(request: Request, plan: Plan, stack: Stack, model: Model | None) -> Quantization | None:
    stored = model.quantization if model else None
    method = stored.method if stored else request.quantize
    if method is None:
        return None
    limits = QUANTIZATION_LIMITS.get(method, Limits())
    reason = _reason_to_dequantize(method, limits, plan, stack) if stored else None
    return Quantization(
        method=method,
        at_load=stored is None and method in AT_LOAD,
        double_quant=stored.double_quant if stored else bool(request.double_quant),
        dequantized_because=reason,
        limits=Limits() if reason else limits,
    )


def _reason_to_dequantize(method: str, limits: Limits, plan: Plan, stack: Stack) -> str | None:
    """Where transformers logs a warning and loads 16-bit weights instead. Before 5.0, FP8 raised an error."""
    refuses_fp8 = () < stack.release_of("transformers") < (5,)
    if method != "mxfp4" and (method != "fp8" or refuses_fp8):
        return None
    too_old = any(
        gpu.capability and limits.min_capability and gpu.capability < limits.min_capability for gpu in plan.gpus
    )
    if too_old or plan.device not in limits.devices:
        return "this device has no kernels for it"
    if method == "mxfp4" and plan.engine_installed:
        if stack.release_of("triton") < (3, 4):
            return "its kernels need Triton 3.4 or newer"
        if "kernels" not in stack.packages:
            return "its kernels need the `kernels` package"
    return None


def _kernel_libraries(plan: Plan) -> Iterator[str]:
    yield from FLASH_LIBRARIES.get(plan.attention.name, ()) if plan.attention else ()
    if plan.quantization and plan.quantization.method == "awq" and release(plan.engine_version) < (5,):
        yield "awq_ext.*"


def _requirements(plan: Plan, stack: Stack, model: Model | None) -> Iterator[Requirement]:
    minimums = {found.package: found.specifier for found in stack.transformers_requires}
    yield Requirement("torch", minimums.get("torch", ""), "running the model")
    yield from (found for found in stack.transformers_requires if found.needed_for and found.package != "torch")
    if plan.quantization or plan.gpus_needed > 1:
        yield Requirement("accelerate", "", "quantized weights" if plan.quantization else "several GPUs")
    if model and model.checkpoint and model.checkpoint.format == "pickle" and release(plan.engine_version) >= (4, 52):
        yield Requirement("torch", ">=2.6", "loading a .bin checkpoint")
    if model and model.adapter:
        yield Requirement("peft", "", "the adapter")
    if plan.attention and (package := FLASH_PACKAGES.get(plan.attention.name)) and not _uses_hub_kernel(plan, stack):
        yield Requirement(package, "", plan.attention.name, install=f"--no-build-isolation {package}")
    if plan.quantization:
        for package in _quantizer_packages(plan.quantization, stack):
            yield Requirement(package, minimums.get(package, ""), f"{plan.quantization.method} weights")


def _uses_hub_kernel(plan: Plan, stack: Stack) -> bool:
    """Without flash-attn, 5.x downloads a prebuilt kernel instead."""
    package = FLASH_PACKAGES.get(plan.attention.name) if plan.attention else None
    can_fetch = "kernels" in stack.packages and stack.release_of("transformers") >= (5,)
    return package is not None and package not in stack.packages and can_fetch


def _quantizer_packages(quantization: Quantization, stack: Stack) -> tuple[str, ...]:
    is_4x = stack.release_of("transformers") < (5,)
    gptq = "auto-gptq" if is_4x and "auto-gptq" in stack.packages else "gptqmodel"
    return {
        **dict.fromkeys(BITSANDBYTES_METHODS, ("bitsandbytes",)),
        "gptq": ("optimum", gptq),
        "awq": ("autoawq" if is_4x else "gptqmodel",),
        "mxfp4": ("triton", "kernels") if quantization.at_load else (),
        **{name: (name,) for name in ("compressed-tensors", "hqq", "aqlm", "eetq", "torchao", "auto-round")},
    }.get(quantization.method, ())


def _objections(deploy: Deploy, plan: Plan) -> Iterator[Finding]:
    request, stack, model = deploy.request, deploy.stack, deploy.model
    yield from length_objections(deploy)
    yield from unsupported_settings(deploy, "kv_cache_dtype", "gpu_memory_utilization")
    if plan.device in ("cpu", "mps") and (request.num_shard or 1) > 1:
        fix = Fix("Leave out --num-shard.")
        yield failed(
            f"A {plan.device} deploy cannot be split into {request.num_shard} shards", fix=fix, id="engine.flags"
        )
    yield from _attention_objections(plan, stack, model)
    if model is None or model.shape is None:
        return
    yield from model_objections(deploy, AT_LOAD)
    method = plan.quantization.method if plan.quantization else None
    if (
        method
        and stack.transformers_quantizers
        and not (model.checkpoint and model.checkpoint.format == "gguf")
        and method not in (*stack.transformers_quantizers, *BITSANDBYTES_METHODS)
    ):
        yield failed(
            "config.json's quantization_config names no quant_method"
            if method == "undeclared"
            else f"transformers {plan.engine_version} cannot load {method} weights",
            f"It knows {', '.join(stack.transformers_quantizers)}.",
            fix=Fix(
                "Upgrade transformers, or use an engine that has this format.", stack.pip("install -U transformers")
            ),
            id="quant.supported",
        )
    if plan.quantization and plan.quantization.at_load and method in BITSANDBYTES_METHODS:
        yield from _unconverted_layers(plan, model, method)


def _unconverted_layers(plan: Plan, model: Model, method: str) -> Iterator[Finding]:
    custom = model.implementation.custom_linears if model.implementation else ()
    if custom or _fuses_experts(model):
        layers = ", ".join(custom) or "the experts"
        yield warned(
            f"Much of this model will not be in {method}",
            f"transformers {plan.engine_version} converts only plain linear layers, and leaves out {layers}.",
            fix=Fix("Use a checkpoint that is already quantized."),
            id="quant.supported",
        )


def _attention_objections(plan: Plan, stack: Stack, model: Model | None) -> Iterator[Finding]:
    name = plan.attention.name if plan.attention else ""
    implementation = model.implementation if model and not model.remote_code else None
    fix = Fix("Choose another kernel with --attention.")
    if name not in ATTENTION:
        known = f"It has {', '.join(ATTENTION)}."
        yield failed(f"transformers has no attention kernel called {name}", known, fix=fix, id="attention.supported")
    elif model and model.shape and implementation:
        others = {"sdpa": implementation.sdpa, "flex_attention": implementation.flex_attention}
        if (implementation.flash_attention if name in FLASH_PACKAGES else others.get(name)) is False:
            summary = f"transformers {plan.engine_version} does not implement {name} for {model.shape.model_type}"
            yield failed(summary, fix=fix, id="attention.supported")
    if _uses_hub_kernel(plan, stack) and plan.device != "cpu":
        yield warned(
            f"{FLASH_PACKAGES[name]} is not installed, so transformers will download a kernel from the Hub at start-up",
            fix=Fix("Install it if the server has no network.", stack.pip(f"install {FLASH_PACKAGES[name]}")),
            id="attention.supported",
        )


def _fuses_experts(model: Model) -> bool:
    stored_fused = any(".experts." in group.name and len(group.shape) == 3 for group in model.tensors)
    has_experts = any(".experts." in group.name for group in model.tensors)
    return stored_fused or (has_experts and model.implementation is not None and model.implementation.fused_experts)


def _holding(plan: Plan, stack: Stack, model: Model) -> Holding:
    implementation = model.implementation or Implementation(known=False)
    upcasts = plan.dtype == "float16" or (plan.bitsandbytes is not None and stack.release_of("transformers") < (5,))
    roles = {Role.LINEAR, Role.TOWER, Role.ROUTER, Role.EXPERT}
    if plan.bitsandbytes and _fuses_experts(model):
        roles -= {Role.ROUTER, Role.EXPERT}
    if plan.quantization and plan.quantization.method == "mxfp4":
        roles = {Role.EXPERT}
    return Holding(
        dtype=plan.dtype,
        quantization=plan.quantization,
        quantized_roles=frozenset(roles),
        unquantized_modules=implementation.keep_float32 + implementation.custom_linears,
        float32_modules=implementation.always_float32 + (implementation.keep_float32 if upcasts else ()),
    )


def _activations(plan: Plan, shape: Shape, held: list[Held]) -> float:
    """The prefill's peak within one layer. `generate` keeps logits for the last token alone."""
    element, tokens = DTYPE_BYTES[plan.dtype], plan.max_input_tokens * plan.batch_size
    peak: float = tokens * (3 * shape.intermediate + 6 * shape.hidden) * element
    if plan.attention and plan.attention.name == "eager":  # the scores, and their float32 softmax
        peak += tokens * plan.max_input_tokens * shape.heads * (2 * element + 4)
    if plan.bitsandbytes:  # a prefill expands one matrix at a time
        peak += element * max((item.group.elements for item in held if item.role is Role.LINEAR), default=0)
    return peak


def _memory(deploy: Deploy, plan: Plan, model: Model, shape: Shape) -> tuple[MemoryBudget, ...]:
    request, machine, stack = deploy.request, deploy.machine, deploy.stack
    held = held_weights(model.tensors, shape, _holding(plan, stack, model))
    adapter = sum(group.elements * group.count * 4 for group in model.adapter.tensors) if model.adapter else 0
    weights = total_bytes(held) + adapter  # PEFT keeps adapters in float32
    room = {gpu.label: free_on(gpu, request.assume_idle) for gpu in plan.gpus if gpu.total_bytes}
    if plan.device == "cpu":
        room = {"RAM": free_ram(machine.ram, request.assume_idle)}
    runtime = CUDA_CONTEXT_BYTES if plan.device in ("cuda", "rocm") else PROCESS_BYTES
    overhead = {"runtime": runtime, "activations": _activations(plan, shape, held)}
    keeps_latents = model.implementation is not None and model.implementation.latent_cache
    # device_map="auto" deals out whole layers, in effect by each GPU's room.
    usable = {device: max(free - sum(overhead.values()), 1) for device, free in room.items()}
    shares = {device: amount / sum(usable.values()) for device, amount in usable.items()}
    granularity = weights / max(len(shape.layers), 1) / 2 if len(room) > 1 else 0
    return tuple(
        budget(
            device,
            available=room[device],
            weights=weights * share,
            cache=cache_cost(
                shape,
                DTYPE_BYTES[plan.dtype] * share,
                keeps_latents=keeps_latents,
                window_slack=None if () < stack.release_of("transformers") < (4, 56) else 0,
            ),
            tokens=plan.max_total_tokens,
            sequences=plan.batch_size,
            overhead=overhead,
            uncertainty=sum(overhead.values()) / 2 + granularity,
            context_limit=plan.context_limit,
        )
        for device, share in shares.items()
    )
