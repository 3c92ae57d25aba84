"""The attention back end that vLLM takes, what it compiles, and the libraries that it launches."""

from collections.abc import Iterator

from msgspec.structs import replace

from doctor.engines.common.kernels import FLASH, GPUS, SIXTEEN_BITS, torch_kernels
from doctor.engines.parts import Kernels, Placement, Precision
from doctor.engines.vllm.behaviour import VllmDeploy
from doctor.engines.vllm.scheduling import is_v1
from doctor.facts import AMPERE, TURING, Attention, Compiles, Limits

ATTENTION = {
    "flash_attention_2": FLASH,
    "flash_attention_3": FLASH,
    "flashinfer": Limits(devices=("cuda",), min_capability=TURING, dtypes=SIXTEEN_BITS, head_dims=(64, 128, 256, 512)),
    "xformers": Limits(devices=GPUS),
    "triton": Limits(devices=GPUS),
}
COMPILED_ATTENTION = ("triton", "flex_attention")
OWN_KERNELS = ("vllm/_C.*", "vllm/_C_stable*")
EXPERT_KERNELS = "vllm/_moe_C*"


def kernels(deploy: VllmDeploy, placement: Placement, precision: Precision) -> Kernels:
    attention = _attention(deploy, placement, precision)
    return torch_kernels(
        deploy,
        placement,
        precision,
        attention=attention,
        compiles=_compiles(deploy, placement, precision, attention.name),
        launched=_launched(deploy, placement, attention.name),
        imported=[EXPERT_KERNELS],
    )


def _attention(deploy: VllmDeploy, placement: Placement, precision: Precision) -> Attention:
    is_asked = deploy.request.attention != "auto"
    name = deploy.request.attention if is_asked else _usual_attention(deploy, placement, precision)
    has_third = placement.architecture.is_hopper and deploy.behaviour.has_flash_attention_3
    if name == "flash_attention_2" and has_third and deploy.options.flash_version != "2":
        name = "flash_attention_3"
    limits = ATTENTION.get(name, Limits())
    # A back end that it chose for a head size that it lacks would have been passed over for the next.
    return Attention(name, limits if is_asked else replace(limits, head_dims=()))


def _usual_attention(deploy: VllmDeploy, placement: Placement, precision: Precision) -> str:
    if placement.device != "cuda":
        return "sdpa" if placement.device == "cpu" else "triton"
    v1 = is_v1(deploy, placement, precision)
    if not _flash_runs(deploy, placement, precision):
        return deploy.behaviour.attention_without_flash if v1 else "xformers"
    if precision.has_fp8_cache and placement.gpus and not placement.architecture.is_hopper:
        return deploy.behaviour.attention_for_fp8_cache if v1 else "xformers"
    return "triton" if deploy.shape and deploy.shape.latent_dim else "flash_attention_2"


def _flash_runs(deploy: VllmDeploy, placement: Placement, precision: Precision) -> bool:
    has_small_heads = deploy.shape is None or deploy.shape.head_dim <= (FLASH.max_head_dim or 0)
    return not placement.architecture.is_below(AMPERE) and precision.dtype in SIXTEEN_BITS and has_small_heads


def _compiles(deploy: VllmDeploy, placement: Placement, precision: Precision, attention: str) -> Compiles | None:
    if placement.device == "cpu":
        return None
    if deploy.has_experts or deploy.options.lora:
        return Compiles("its kernels for experts and adapters")
    if not is_v1(deploy, placement, precision):
        return None
    if not deploy.options.eager or attention in COMPILED_ATTENTION:
        return Compiles("the model's kernels")
    return Compiles("some helper kernels", certain=deploy.behaviour.always_compiles_helpers)


def _launched(deploy: VllmDeploy, placement: Placement, attention: str) -> Iterator[str]:
    yield from OWN_KERNELS
    if deploy.has_experts:
        yield EXPERT_KERNELS
    if attention.startswith("flash_attention") and not placement.architecture.is_below(AMPERE):
        yield f"vllm/vllm_flash_attn/_vllm_fa{attention[-1]}_C*"
    if attention in ("xformers", "flashinfer"):
        yield f"{attention}/*"
