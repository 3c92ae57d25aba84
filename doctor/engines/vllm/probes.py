"""The kernels that vLLM will run, called as its back ends in v1/attention/backends call them."""

import re
from collections.abc import Iterator

from doctor.engines.common.probes import (
    LAYERS,
    QUANTIZATION,
    attention_name,
    attention_probe,
    has_datacentre_blackwell,
    packed_method,
)
from doctor.engines.probe import Probe
from doctor.engines.vllm.behaviour import Behaviour
from doctor.facts.machine import weakest
from doctor.facts.model import Shape
from doctor.facts.plan import Plan

OPERATORS = "vllm._custom_ops"
PAGE_TOKENS = 16
# The newest home comes first.
TRITON_ATTENTION = [
    f"vllm.{package}.ops.triton_unified_attention.unified_attention" for package in ("v1.attention", "attention")
]


def kernel_probes(plan: Plan, shape: Shape | None, behaviour: Behaviour) -> Iterator[Probe]:
    if plan.device == "cpu":
        return
    if not (shape and shape.latent_dim):  # latent attention has kernels of its own
        yield from _attention(plan)
    yield from _operators(plan, behaviour)


def _attention(plan: Plan) -> Iterator[Probe]:
    name = attention_name(plan)
    if (flash := re.fullmatch(r"flash_attention_([23])", name)) and plan.device == "cuda":
        function = "vllm.vllm_flash_attn.flash_attn_varlen_func"
        yield attention_probe(plan, "paged.flash_varlen", function=function, version=int(flash[1]), page=PAGE_TOKENS)
    elif name == "flashinfer" and not has_datacentre_blackwell(plan):  # where it picks a kernel as it runs
        yield attention_probe(plan, "paged.flashinfer", page=PAGE_TOKENS)
    elif name == "triton":
        yield attention_probe(plan, "paged.triton_unified", functions=TRITON_ATTENTION, page=PAGE_TOKENS)


def _operators(plan: Plan, behaviour: Behaviour) -> Iterator[Probe]:
    extensions = [name.partition(".")[0].replace("/", ".") for name in plan.launched if name.startswith("vllm/_C")]
    options = {"module": OPERATORS, "extensions": extensions}
    yield Probe("vLLM's rotary embedding", LAYERS, "layers.rotary", options)
    yield Probe("vLLM's RMS norm", LAYERS, "layers.norm", options)
    method = packed_method(plan)
    marlin_floor = behaviour.floors.get(f"{method}_marlin")
    if isinstance(marlin_floor, tuple) and weakest(plan.gpus).reaches(marlin_floor):
        return  # it repacks both formats for Marlin, which is another kernel
    if method == "awq":
        yield Probe(method, QUANTIZATION, "quantized.awq", options | {"function": f"{OPERATORS}.awq_gemm"})
    elif method == "gptq":
        yield Probe(method, QUANTIZATION, "quantized.gptq", options)
