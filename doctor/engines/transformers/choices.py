"""What transformers chooses, and the packages that its choices need."""

from collections.abc import Iterator

from msgspec.structs import replace

from doctor.engines import bitsandbytes
from doctor.engines.rules import FLASH
from doctor.facts import (
    BITSANDBYTES_METHODS,
    Attention,
    Compiles,
    Limits,
    Model,
    Plan,
    Quantization,
    Request,
    Requirement,
    Stack,
    release,
)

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


def compiles(plan: Plan) -> Compiles | None:
    quantization = plan.quantization
    if plan.device not in ("cuda", "rocm"):
        return None
    if quantization and quantization.method in ("fp8", "mxfp4") and not quantization.dequantized_because:
        return Compiles(f"its {quantization.method} kernels")
    if quantization and quantization.method in ("awq", "gptq"):
        return Compiles(f"some {quantization.method} kernels", certain=False)
    return Compiles("flex_attention") if plan.attention and plan.attention.name == "flex_attention" else None


def attention(request: Request, model: Model | None) -> Attention:
    name = request.attention
    if name == "auto":
        implementation = model.implementation if model else None
        name = "eager" if implementation and implementation.sdpa is False else "sdpa"
    return Attention(name, ATTENTION.get(name, Limits()))


def quantization(request: Request, plan: Plan, stack: Stack, model: Model | None) -> Quantization | None:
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


def kernel_libraries(plan: Plan) -> Iterator[str]:
    yield from FLASH_LIBRARIES.get(plan.attention.name, ()) if plan.attention else ()
    if plan.quantization and plan.quantization.method == "awq" and release(plan.engine_version) < (5,):
        yield "awq_ext.*"


def requirements(plan: Plan, stack: Stack, model: Model | None) -> Iterator[Requirement]:
    minimums = {found.package: found.specifier for found in stack.transformers_requires}
    yield Requirement("torch", minimums.get("torch", ""), "running the model")
    yield from (found for found in stack.transformers_requires if found.needed_for and found.package != "torch")
    if plan.quantization or plan.gpus_needed > 1:
        yield Requirement("accelerate", "", "quantized weights" if plan.quantization else "several GPUs")
    if model and model.checkpoint and model.checkpoint.format == "pickle" and release(plan.engine_version) >= (4, 52):
        yield Requirement("torch", ">=2.6", "loading a .bin checkpoint")
    if model and model.adapter:
        yield Requirement("peft", "", "the adapter")
    if plan.attention and (package := FLASH_PACKAGES.get(plan.attention.name)) and not uses_hub_kernel(plan, stack):
        yield Requirement(package, "", plan.attention.name, install=f"--no-build-isolation {package}")
    if plan.quantization:
        for package in _quantizer_packages(plan.quantization, stack):
            yield Requirement(package, minimums.get(package, ""), f"{plan.quantization.method} weights")


def uses_hub_kernel(plan: Plan, stack: Stack) -> bool:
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


def fuses_experts(model: Model) -> bool:
    stored_fused = any(".experts." in group.name and len(group.shape) == 3 for group in model.tensors)
    has_experts = any(".experts." in group.name for group in model.tensors)
    return stored_fused or (has_experts and model.implementation is not None and model.implementation.fused_experts)
