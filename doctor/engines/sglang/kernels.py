"""The attention back end that SGLang takes, and the libraries that it launches."""

from collections.abc import Iterator

from msgspec.structs import replace

from doctor.engines.common.kernels import FLASH, SIXTEEN_BITS, torch_kernels
from doctor.engines.parts import Kernels, Placement, Precision
from doctor.engines.sglang.behaviour import SglangDeploy
from doctor.facts.architecture import TURING
from doctor.facts.model import Shape
from doctor.facts.plan import Attention, Compiles, Limits

ATTENTION = {
    "flash_attention_3": replace(FLASH, devices=("cuda",), min_capability=None, generations=(8, 9)),
    "trtllm_mha": Limits(devices=("cuda",), generations=(9, 10, 12)),
    "flashinfer": Limits(devices=("cuda",), min_capability=TURING, dtypes=SIXTEEN_BITS),
    "aiter": Limits(devices=("rocm",)),
}
ATTENTION_LIBRARIES = {"flash_attention_3": "sgl_kernel/flash_ops*", "flashinfer": "flashinfer/*"}


def kernels(deploy: SglangDeploy, placement: Placement, precision: Precision) -> Kernels:
    is_guess = deploy.request.attention == "auto"
    name = _usual_attention(deploy, placement) if is_guess else deploy.request.attention
    return torch_kernels(
        deploy,
        placement,
        precision,
        attention=Attention(name, ATTENTION.get(name, Limits()), is_guess),
        compiles=None if placement.device == "cpu" else Compiles("its cache and attention kernels"),
        launched=_launched(placement, name),
    )


def _usual_attention(deploy: SglangDeploy, placement: Placement) -> str:
    """Follows get_default_attn_backend, and the choices that it makes for particular models."""
    shape = deploy.shape or Shape(model_type="")
    if placement.device == "cpu":
        return "sdpa"
    if shape.index_dim:
        return "dsv4" if shape.compression else "nsa"
    return _attention_on_cuda(deploy, shape, placement) if placement.device == "cuda" else "aiter"


def _attention_on_cuda(deploy: SglangDeploy, shape: Shape, placement: Placement) -> str:
    architecture = placement.architecture
    if not shape.latent_dim and shape.widest_head > (FLASH.max_head_dim or 0):
        return "triton"
    if architecture.is_hopper and deploy.behaviour.prefers_flash_attention_3:
        return "flash_attention_3"
    if architecture.is_datacenter_blackwell and shape.latent_dim:
        return "trtllm_mla"
    if architecture.is_datacenter_blackwell and (shape.has_sinks or deploy.behaviour.prefers_trtllm):
        return "trtllm_mha"
    has_flashinfer = "flashinfer-python" in deploy.stack.packages or not deploy.is_installed
    return "flashinfer" if has_flashinfer and not (shape.latent_dim or shape.has_sinks) else "triton"


def _launched(placement: Placement, attention: str) -> Iterator[str]:
    yield "sgl_kernel/common_ops*"
    yield f"sgl_kernel/sm{90 if placement.architecture.is_hopper else 100}/common_ops*"
    if attention in ATTENTION_LIBRARIES:
        yield ATTENTION_LIBRARIES[attention]
