"""What transformers chooses when it is not told."""

from collections.abc import Iterator

from msgspec.structs import replace

from doctor.engines.common import bitsandbytes
from doctor.engines.common.kernels import FLASH, GPUS, torch_kernels
from doctor.engines.common.models import lengths_of, scaled_context
from doctor.engines.parts import Choices, Lengths, Placement, Precision
from doctor.engines.transformers.behaviour import TransformersDeploy
from doctor.engines.transformers.hub_kernels import fetched_triton_kernels
from doctor.facts.architecture import ADA, HOPPER, TURING
from doctor.facts.model import Model
from doctor.facts.plan import BITSANDBYTES_METHODS, Attention, Compiles, Limits, Quantization

USUAL_TOKENS = 2048
AT_LOAD = (*BITSANDBYTES_METHODS, "fp8", "mxfp4")
OLDEST_TRITON_FOR_MXFP4 = (3, 4)
TRITON_FOR_TORCHS_OWN_KERNELS = ((3, 6), (4,))  # from, and before
ATTENTION = {
    "eager": Limits(),
    "sdpa": Limits(),
    "flex_attention": Limits(),
    "flash_attention_2": FLASH,
    "flash_attention_3": replace(FLASH, devices=("cuda",)),
    "flash_attention_4": replace(FLASH, devices=("cuda",), min_capability=HOPPER),
}
FLASH_LIBRARIES = {"flash_attention_2": "flash_attn_2_cuda.*", "flash_attention_3": "flash_attn_3*"}
QUANTIZATION_LIMITS = {
    **dict.fromkeys(BITSANDBYTES_METHODS, bitsandbytes.LIMITS),
    "fp8": Limits(devices=GPUS, min_capability=ADA),
    "fbgemm_fp8": Limits(devices=("cuda",), min_capability=HOPPER),
    "mxfp4": Limits(devices=(*GPUS, "cpu"), min_capability=TURING),
}


def choose(deploy: TransformersDeploy) -> Choices:
    request = deploy.request
    placement = deploy.placed(deploy.device(), request.num_shard or 1)
    quantization = _quantization(deploy, placement)
    precision = Precision(dtype=_dtype(deploy, quantization), emulates_bfloat16=True, quantization=quantization)
    attention = _attention(deploy)
    kernels = torch_kernels(
        deploy,
        placement,
        precision,
        attention=Attention(attention, ATTENTION.get(attention, Limits())),
        compiles=_compiles(deploy, placement, precision.quantization, attention) if placement.device in GPUS else None,
        launched=_launched(deploy, precision, attention),
    )
    return Choices(placement, precision, _lengths(deploy), kernels)


def _dtype(deploy: TransformersDeploy, quantization: Quantization | None) -> str:
    if deploy.request.dtype != "auto":
        return deploy.request.dtype
    return "float16" if defaults_to_float16(deploy, quantization) else deploy.stored_dtype


def defaults_to_float16(deploy: TransformersDeploy, quantization: Quantization | None) -> bool:
    """Tells whether a load with no dtype gets float16, as transformers 4 arranges for bitsandbytes."""
    uses_bitsandbytes = quantization is not None and quantization.method in BITSANDBYTES_METHODS
    return uses_bitsandbytes and not deploy.behaviour.loads_stored_dtype


def fuses_experts(model: Model) -> bool:
    experts = [group for group in model.tensors if ".experts." in group.name]
    fused_on_loading = bool(experts and model.implementation and model.implementation.fused_experts)
    return fused_on_loading or any(len(group.shape) == 3 for group in experts)


def _lengths(deploy: TransformersDeploy) -> Lengths:
    request, limit = deploy.request, scaled_context(deploy.shape)
    usual = max(min(USUAL_TOKENS, limit or USUAL_TOKENS), request.max_input_tokens or 0)
    return lengths_of(deploy, usual, limit, refuses_longer=False, batch_size=request.batch_size or 1)


def _attention(deploy: TransformersDeploy) -> str:
    if deploy.request.attention != "auto":
        return deploy.request.attention
    implementation = deploy.model.implementation if deploy.model else None
    return "eager" if implementation and implementation.sdpa is False else "sdpa"


def _quantization(deploy: TransformersDeploy, placement: Placement) -> Quantization | None:
    stored = deploy.model.quantization if deploy.model else None
    method = stored.method if stored else deploy.request.quantize
    if method is None:
        return None
    limits = QUANTIZATION_LIMITS.get(method, Limits())
    if stored is None:
        double_quant = bool(deploy.request.double_quant)
        return Quantization(method=method, at_load=method in AT_LOAD, double_quant=double_quant, limits=limits)
    reason = _reason_to_dequantize(deploy, placement, method, limits)
    return Quantization(
        method=method,
        schemes=stored.schemes,
        double_quant=stored.double_quant,
        dequantized_because=reason,
        limits=Limits() if reason else limits,
    )


def _reason_to_dequantize(deploy: TransformersDeploy, placement: Placement, method: str, limits: Limits) -> str | None:
    """Says why transformers will log a warning and load 16-bit weights instead."""
    if not (method == "mxfp4" or (method == "fp8" and deploy.behaviour.dequantizes_fp8)):
        return None
    if placement.device not in limits.devices or placement.architecture.is_below(limits.min_capability or (0, 0)):
        return "this device has no kernels for it"
    return _lacking_for_mxfp4(deploy) if method == "mxfp4" and deploy.is_installed else None


def _lacking_for_mxfp4(deploy: TransformersDeploy) -> str | None:
    if deploy.stack.release_of("triton") < OLDEST_TRITON_FOR_MXFP4:
        return "its kernels need Triton 3.4 or newer"
    return None if "kernels" in deploy.stack.packages else "its kernels need the `kernels` package"


def _compiles(
    deploy: TransformersDeploy, placement: Placement, quantization: Quantization | None, attention: str
) -> Compiles | None:
    if quantization and quantization.method in ("fp8", "mxfp4") and not quantization.dequantized_because:
        return Compiles(f"its {quantization.method} kernels")
    if attention == "flex_attention":
        return Compiles("flex_attention")
    if fetched := fetched_triton_kernels(deploy, placement.device):
        return Compiles(f"the kernels of {' and '.join(fetched)}")
    if _compiles_rotary_product(deploy):
        return Compiles("torch's kernel for the rotary angles")
    if quantization and quantization.method in ("awq", "gptq"):
        return Compiles(f"some {quantization.method} kernels", certain=False)
    return None


def _compiles_rotary_product(deploy: TransformersDeploy) -> bool:
    torch, model = deploy.stack.torch, deploy.model
    if not (model and model.implementation and model.implementation.rotary_outer_product):
        return False
    oldest, beyond = TRITON_FOR_TORCHS_OWN_KERNELS
    has_triton = oldest <= deploy.stack.release_of("triton") < beyond
    return bool(torch and torch.compiles_outer_products) and has_triton and not deploy.options.no_native_jit


def _launched(deploy: TransformersDeploy, precision: Precision, attention: str) -> Iterator[str]:
    if attention in FLASH_LIBRARIES:
        yield FLASH_LIBRARIES[attention]
    if precision.method == "awq" and deploy.behaviour.awq_package == "autoawq":
        yield "awq_ext.*"
