"""The attention back end that vLLM takes, what it compiles, and the libraries that it launches."""

from collections.abc import Iterator

from doctor.engines.common.kernels import FLASH, GPUS, SIXTEEN_BITS, torch_kernels
from doctor.engines.parts import Kernels, Placement, Precision
from doctor.engines.vllm.behaviour import VllmDeploy
from doctor.engines.vllm.scheduling import is_v1
from doctor.facts.architecture import AMPERE, TURING
from doctor.facts.model import Shape
from doctor.facts.plan import Attention, Compiles, Limits

ATTENTION = {
    "flash_attention_2": FLASH,
    "flash_attention_3": FLASH,
    "flash_attention_4": FLASH,
    "flashinfer": Limits(devices=("cuda",), min_capability=TURING, dtypes=SIXTEEN_BITS, head_dims=(64, 128, 256, 512)),
    "xformers": Limits(devices=GPUS),
    "triton": Limits(devices=GPUS),
    # From supports_compute_capability in v1/attention/backends/mla of 0.35.0.
    "triton_mla": Limits(needs_latents=True),
    "flash_attn_mla": Limits(devices=("cuda",), needs_latents=True, generations=(9,)),
    "flashmla": Limits(devices=("cuda",), needs_latents=True, generations=(9, 10)),
    "cutlass_mla": Limits(devices=("cuda",), needs_latents=True, generations=(10,)),
    "flashinfer_mla": Limits(devices=("cuda",), needs_latents=True, generations=(10,)),
    **dict.fromkeys(("rocm_attn", "rocm_aiter_fa", "rocm_aiter_unified_attn"), Limits(devices=("rocm",))),
    **dict.fromkeys(("rocm_aiter_mla", "rocm_aiter_triton_mla"), Limits(devices=("rocm",), needs_latents=True)),
}
COMPILED_ATTENTION = ("triton", "flex_attention")
WIDEST_USUAL_HEAD = 128
OWN_KERNELS = ("vllm/_C.*", "vllm/_C_stable*", "vllm/_rocm_C*")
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
    is_passed_over = placement.device == "rocm" and not deploy.behaviour.rocm_obeys_back_end
    is_guess = deploy.request.attention == "auto" or is_passed_over
    name = _usual_attention(deploy, placement, precision) if is_guess else deploy.request.attention
    if name == "flash_attention_2":  # it has one back end for all versions
        name = f"flash_attention_{_flash_version(deploy, placement)}"
    return Attention(name, ATTENTION.get(name.lower(), Limits()), is_guess)


def _flash_version(deploy: VllmDeploy, placement: Placement) -> int:
    """Follows get_flash_attn_version in v1/attention/backends/fa_utils.py."""
    options, behaviour, architecture = deploy.options, deploy.behaviour, placement.architecture
    by_variable = options.flash_version if behaviour.reads_flash_variable else None
    if str(options.attention_config.get("flash_attn_version", by_variable)) == "2":
        return 2
    if architecture.is_hopper and behaviour.has_flash_attention_3:
        return 3
    width = deploy.shape.widest_head if deploy.shape else 0
    takes_heads = width <= WIDEST_USUAL_HEAD or width in behaviour.wide_heads_of_flash_attention_4
    has_fourth = architecture.is_datacenter_blackwell and behaviour.has_flash_attention_4
    return 4 if has_fourth and takes_heads and not options.batch_invariant else 2


def _usual_attention(deploy: VllmDeploy, placement: Placement, precision: Precision) -> str:
    """Follows its order of preference, in which a back end that cannot serve the model is passed over."""
    shape, architecture, behaviour = deploy.shape or Shape(model_type=""), placement.architecture, deploy.behaviour
    if placement.device == "rocm" and behaviour.rocm_prefers_own_attention and not shape.latent_dim:
        return "rocm_attn"
    if placement.device != "cuda":
        return "sdpa" if placement.device == "cpu" else "triton"
    if shape.index_dim:
        return "sparse_mla"
    if shape.latent_dim:
        return "mla" if architecture.is_hopper or architecture.is_datacenter_blackwell else "triton"
    return _plain_attention_on_cuda(deploy, shape, placement, precision)


def _plain_attention_on_cuda(deploy: VllmDeploy, shape: Shape, placement: Placement, precision: Precision) -> str:
    architecture, behaviour = placement.architecture, deploy.behaviour
    has_flash = _flash_runs(deploy, shape, placement, precision)
    takes_flash = has_flash and _flash_reads_cache(placement, precision)
    if not is_v1(deploy, placement, precision):
        return "flash_attention_2" if takes_flash else "xformers"
    has_flashinfer = _flashinfer_runs(deploy, shape, placement, precision)
    if has_flashinfer and architecture.is_datacenter_blackwell and behaviour.blackwell_prefers_flashinfer:
        return "flashinfer"
    if takes_flash:
        return "flash_attention_2"
    if has_flashinfer and behaviour.falls_back_to_flashinfer:
        return "flashinfer"
    return "triton" if shape.has_sinks or has_flash else behaviour.attention_without_flash


def _flash_reads_cache(placement: Placement, precision: Precision) -> bool:
    return not precision.has_fp8_cache or not placement.gpus or placement.architecture.is_hopper


def _flash_runs(deploy: VllmDeploy, shape: Shape, placement: Placement, precision: Precision) -> bool:
    width, architecture = shape.widest_head, placement.architecture
    takes_heads = width <= (FLASH.max_head_dim or 0) and width % deploy.behaviour.flash_head_multiple == 0
    takes_sinks = architecture.is_hopper or not shape.has_sinks
    return not architecture.is_below(AMPERE) and precision.dtype in SIXTEEN_BITS and takes_heads and takes_sinks


def _flashinfer_runs(deploy: VllmDeploy, shape: Shape, placement: Placement, precision: Precision) -> bool:
    architecture = placement.architecture
    floor = TURING if deploy.behaviour.turing_takes_flashinfer else AMPERE
    is_at_hand = "flashinfer-python" in deploy.stack.packages or not deploy.is_installed
    takes_heads = shape.widest_head in (0, 64, 128, 256)
    takes_sinks = architecture.is_datacenter_blackwell or not shape.has_sinks
    suits = takes_heads and takes_sinks and precision.dtype in SIXTEEN_BITS
    return is_at_hand and not architecture.is_below(floor) and suits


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
    # Version 4 has no library: it is compiled for the GPU at hand.
    if attention in ("flash_attention_2", "flash_attention_3") and not placement.architecture.is_below(AMPERE):
        yield f"vllm/vllm_flash_attn/_vllm_fa{attention[-1]}_C*"
    if attention in ("xformers", "flashinfer"):
        yield f"{attention}/*"
