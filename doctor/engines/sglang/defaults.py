"""What SGLang chooses when it is not told."""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from doctor.engines.common import paged
from doctor.engines.common.kernels import FLASH, SIXTEEN_BITS, torch_kernels
from doctor.engines.common.models import lengths_of, quantization_of, scaled_context
from doctor.engines.parts import Choices, Placement, Precision, Split
from doctor.engines.sglang.behaviour import SglangDeploy
from doctor.engines.sglang.options import AT_LOAD
from doctor.facts import AMPERE, TURING, Attention, Compiles, Limits, Quantization

FALLBACK_CONTEXT = 2048
CAPABILITIES = {
    "gptq": (6, 0),
    "awq": TURING,
    "w8a8_int8": TURING,
    **dict.fromkeys(("awq_marlin", "gptq_marlin", "fp8", "mxfp4"), AMPERE),
}
ATTENTION = {
    "flash_attention_3": replace(FLASH, devices=("cuda",)),
    "flashinfer": Limits(devices=("cuda",), min_capability=TURING, dtypes=SIXTEEN_BITS),
}
ATTENTION_LIBRARIES = {"flash_attention_3": "sgl_kernel/flash_ops*", "flashinfer": "flashinfer/*"}


def choose(deploy: SglangDeploy) -> Choices:
    placement, limit = _placement(deploy), scaled_context(deploy.shape)
    precision = Precision(
        dtype=_dtype(deploy, placement), quantization=_quantization(deploy), kv_cache_dtype=paged.cache_dtype(deploy)
    )
    lengths = lengths_of(deploy, limit or FALLBACK_CONTEXT, limit, refuses_longer=not deploy.options.allows_longer)
    attention = _attention(deploy, placement)
    kernels = torch_kernels(
        deploy,
        placement,
        precision,
        attention=Attention(attention, ATTENTION.get(attention, Limits())),
        compiles=None if placement.device == "cpu" else Compiles("its cache and attention kernels"),
        launched=_launched(placement, attention),
    )
    return Choices(placement, precision, lengths, kernels)


def _placement(deploy: SglangDeploy) -> Placement:
    options, tensor = deploy.options, deploy.request.num_shard or 1
    # With data-parallel attention, the replicas divide the GPUs among them rather than each bringing its own.
    world = tensor * options.pipeline * (1 if options.dp_attention else options.replicas)
    needed = math.ceil(world / options.nodes)
    split = Split(
        tensor=tensor,
        attention=max(tensor // options.replicas, 1) if options.dp_attention else tensor,
        experts=tensor,
        pipeline=options.pipeline,
        first_rank=options.node_rank * needed,
        spans_machines=options.nodes > 1,
    )
    return deploy.placed(deploy.device(serves_on_cpu=False), needed, split)


def _dtype(deploy: SglangDeploy, placement: Placement) -> str:
    if placement.architecture.is_below(AMPERE):
        return "float16"  # whatever was asked for
    if deploy.request.dtype != "auto":
        return deploy.request.dtype
    if deploy.stored_dtype != "float32":
        return deploy.stored_dtype
    return "bfloat16" if deploy.shape and deploy.shape.model_type.startswith("gemma") else "float16"


def _quantization(deploy: SglangDeploy) -> Quantization | None:
    asked = deploy.request.quantize or ""
    kernel = asked if "marlin" in asked else deploy.stored_method or asked
    return quantization_of(deploy, AT_LOAD, Limits(min_capability=CAPABILITIES.get(kernel)))


def _attention(deploy: SglangDeploy, placement: Placement) -> str:
    if deploy.request.attention != "auto":
        return deploy.request.attention
    if placement.device != "cuda":
        return "sdpa" if placement.device == "cpu" else "triton"
    if placement.architecture.is_hopper and deploy.behaviour.prefers_flash_attention_3:
        return "flash_attention_3"
    has_flashinfer = "flashinfer-python" in deploy.stack.packages or not deploy.is_installed
    return "flashinfer" if has_flashinfer and not (deploy.shape and deploy.shape.latent_dim) else "triton"


def _launched(placement: Placement, attention: str) -> Iterator[str]:
    yield "sgl_kernel/common_ops*"
    yield f"sgl_kernel/sm{90 if placement.architecture.is_hopper else 100}/common_ops*"
    if attention in ATTENTION_LIBRARIES:
        yield ATTENTION_LIBRARIES[attention]
