"""The kernels that SGLang will run, called as its back ends in srt/layers/attention call them."""

from collections.abc import Iterator

from doctor.engines.common.probes import LAYERS, attention_name, attention_probe, has_datacentre_blackwell, launches
from doctor.engines.probe import Probe
from doctor.facts.model import Shape
from doctor.facts.plan import Plan

# Each list has the newest home first.
FLASH_ATTENTION_3 = [
    "sglang.kernels.ops.attention.flash_attention.flash_attn_with_kvcache",
    "sglang.jit_kernel.flash_attention.flash_attn_with_kvcache",
    "sgl_kernel.flash_attn.flash_attn_with_kvcache",
]
TRITON_ATTENTION = [
    "sglang.kernels.ops.attention.extend_attention.extend_attention_fwd",
    "sglang.srt.layers.attention.triton_ops.extend_attention.extend_attention_fwd",
]
TENSORRT_PAGE_TOKENS = 64


def kernel_probes(plan: Plan, shape: Shape | None) -> Iterator[Probe]:
    if plan.device == "cpu":
        return
    if not (shape and shape.latent_dim):  # latent attention has kernels of its own
        yield from _attention(plan)
    if launches(plan, "sgl_kernel/"):
        yield Probe("SGLang's RMS norm", LAYERS, "layers.norm", {"module": "sgl_kernel"})


def _attention(plan: Plan) -> Iterator[Probe]:
    name = attention_name(plan)
    if name == "flash_attention_3":
        yield attention_probe(plan, "paged.flash_with_cache", functions=FLASH_ATTENTION_3, page=1)
    elif name == "flashinfer":
        yield attention_probe(plan, "paged.flashinfer", page=1, wrapper={"backend": "fa2"})
    elif name == "triton":
        yield attention_probe(plan, "paged.triton_extend", functions=TRITON_ATTENTION)
    elif name == "trtllm_mha" and has_datacentre_blackwell(plan):  # elsewhere it is another kernel
        yield attention_probe(plan, "paged.tensorrt", page=TENSORRT_PAGE_TOKENS)
