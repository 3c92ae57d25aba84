"""The probes of the kernels that come with torch, bitsandbytes and Triton, whichever engine calls them."""

from collections.abc import Iterator
from typing import Any

from doctor.engines.probe import Probe
from doctor.facts.machine import weakest
from doctor.facts.plan import Plan

ATTENTION, QUANTIZATION, LAYERS = "attention.supported", "quant.supported", "gpu.kernels"
SDPA_BACKENDS = {"flash": "FLASH_ATTENTION", "efficient": "EFFICIENT_ATTENTION", "cuDNN": "CUDNN_ATTENTION"}


def launches(plan: Plan, prefix: str) -> bool:
    return any(name.startswith(prefix) for name in plan.launched)


def has_datacentre_blackwell(plan: Plan) -> bool:
    """Tells whether a GPU can run the TensorRT-LLM attention that FlashInfer ships ready-made."""
    return any(gpu.capability and gpu.capability[0] == 10 for gpu in plan.gpus)


def attention_name(plan: Plan) -> str:
    return plan.attention.name if plan.attention else ""


def attention_probe(plan: Plan, kind: str, **options: Any) -> Probe:
    return Probe(attention_name(plan), ATTENTION, kind, options)


def packed_method(plan: Plan) -> str | None:
    """Gives the quantization that runs in the engine's own kernels."""
    quantization = plan.quantization
    return quantization.method if quantization and not (quantization.dequantized_because or plan.bitsandbytes) else None


def torch_probes(plan: Plan) -> Iterator[Probe]:
    yield Probe(f"{plan.dtype} matmul", "dtype.supported", "layers.matmul")
    yield from _attention(plan)
    if plan.quantization and plan.bitsandbytes:
        options = {"method": plan.quantization.method, "double_quant": plan.quantization.double_quant}
        yield Probe(f"bitsandbytes {plan.quantization.method}", "bitsandbytes.build", "quantized.bitsandbytes", options)
    elif packed_method(plan) == "fp8" and weakest(plan.gpus).has_fp8:
        yield Probe("fp8 matmul", QUANTIZATION, "quantized.fp8", {"fp8_type": weakest(plan.gpus).fp8_type})
    if plan.compiles and plan.compiles.certain:
        yield Probe("a Triton kernel", "triton.toolchain", "compiled.add")


def _attention(plan: Plan) -> Iterator[Probe]:
    name = attention_name(plan)
    if name in ("sdpa", "eager", "xformers"):
        yield attention_probe(plan, f"attention.{name}")
    if name == "sdpa" and plan.device == "cuda":
        for title, backend in SDPA_BACKENDS.items():
            yield Probe(f"sdpa ({title})", ATTENTION, "attention.sdpa", {"backend": backend}, required=False)
