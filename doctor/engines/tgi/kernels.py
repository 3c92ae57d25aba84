"""The attention that TGI takes, what it compiles, and the libraries that it launches."""

from collections.abc import Iterator

from doctor.engines.common.kernels import FLASH, GPUS, torch_kernels
from doctor.engines.parts import Kernels, Placement, Precision
from doctor.engines.tgi.behaviour import TgiDeploy
from doctor.facts import AMPERE, TURING, Architecture, Attention, Compiles, Limits

FLASHINFER_HEAD_DIMS = (64, 128, 256)
ATTENTION = {
    "flash_attention_1": Limits(devices=GPUS, min_capability=TURING, dtypes=("float16",), max_head_dim=128),
    "flash_attention_2": FLASH,
    "flashdecoding": FLASH,
    "flashinfer": Limits(devices=("cuda",), min_capability=TURING, head_dims=FLASHINFER_HEAD_DIMS),
}
ATTENTION_LIBRARIES = {
    "flash_attention_1": "flash_attn_cuda.*",
    "flash_attention_2": "flash_attn_2_cuda.*",
    "flashdecoding": "flash_attn_2_cuda.*",
    "flashinfer": "flashinfer/*",
}
LAYER_KERNELS = ("rotary_emb.*", "dropout_layer_norm.*", "vllm/_C.*", "attention_kernels/*")
METHOD_LIBRARIES = {"awq": "awq_inference_engine.*", "eetq": "EETQ.*"}


def kernels(deploy: TgiDeploy, placement: Placement, precision: Precision) -> Kernels:
    name = _attention(deploy, placement)
    return torch_kernels(
        deploy,
        placement,
        precision,
        attention=Attention(name, ATTENTION.get(name, Limits())),
        compiles=_compiles(deploy, placement, precision.method),
        launched=_launched(deploy, placement.architecture, precision.method, name),
    )


def _attention(deploy: TgiDeploy, placement: Placement) -> str:
    if placement.device == "cpu" or not deploy.options.uses_flash:
        return "eager"
    name = deploy.request.attention
    if name == "auto":
        name = deploy.options.attention_variable or _usual_attention(deploy, placement)
    return _beside_paged(deploy, placement.architecture) if name in ("auto", "paged") else name


def _usual_attention(deploy: TgiDeploy, placement: Placement) -> str:
    shape, architecture = deploy.shape, placement.architecture
    if not deploy.behaviour.prefers_flashinfer or placement.device != "cuda" or architecture.is_below(TURING):
        return "paged"
    if not shape or (shape.head_dim in FLASHINFER_HEAD_DIMS and shape.model_type not in ("falcon", "deepseek_v2")):
        return "flashinfer"
    return "paged" if architecture.is_below(AMPERE) else "flashdecoding"


def _beside_paged(deploy: TgiDeploy, architecture: Architecture) -> str:
    """Gives the kernel for the prefill, which paged attention leaves to another."""
    if deploy.behaviour.takes_flash_attention_2_anywhere or not architecture.is_below(AMPERE):
        return "flash_attention_2"
    return "eager" if architecture.is_below(TURING) else "flash_attention_1"


def _uses_exllama(deploy: TgiDeploy, architecture: Architecture) -> bool:
    is_refused = deploy.behaviour.exllama_checks_gpu and architecture.is_below(AMPERE)
    return bool(deploy.behaviour.exllama_library) and not is_refused and not deploy.options.no_exllama


def _compiles(deploy: TgiDeploy, placement: Placement, method: str | None) -> Compiles | None:
    if placement.device == "cpu":
        return None
    if method == "gptq":
        is_replaced = _uses_exllama(deploy, placement.architecture) and deploy.behaviour.exllama_replaces_triton
        return Compiles("its GPTQ kernel", certain=not is_replaced)
    if deploy.has_experts:
        return Compiles("its kernels for experts")
    return Compiles("its batching kernels") if deploy.behaviour.compiles_batching else None


def _launched(deploy: TgiDeploy, architecture: Architecture, method: str | None, attention: str) -> Iterator[str]:
    if attention in ATTENTION_LIBRARIES:
        yield ATTENTION_LIBRARIES[attention]
        yield from LAYER_KERNELS
    if method == "exl2" or (method == "gptq" and _uses_exllama(deploy, architecture)):
        yield f"{deploy.behaviour.exllama_library}.*"
    if method in ("gptq", "awq", "marlin", "fp8") and not architecture.is_below(AMPERE):
        yield "marlin_kernels/*"
    if method in METHOD_LIBRARIES:
        yield METHOD_LIBRARIES[method]
