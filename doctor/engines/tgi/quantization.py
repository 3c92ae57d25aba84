"""The quantized weights that TGI refuses, misreads or quietly does not make."""

from collections.abc import Iterator

from doctor.engines.objections import caution, refusal
from doctor.engines.parts import Choices, Placement
from doctor.engines.tgi.behaviour import TgiDeploy
from doctor.engines.tgi.families import is_implemented, is_loaded_by_transformers, model_type
from doctor.engines.tgi.launcher import forwarded_method
from doctor.engines.tgi.options import AT_LOAD, METHODS, PACKED
from doctor.facts import Finding
from doctor.facts.plan import BITSANDBYTES_METHODS

# get_model ends by refusing these for a model that it has no code for.
NOT_FOR_AUTO_MODELS = ("gptq", "awq", "nf4", "fp4", "eetq", "exl2")


def quantization_objections(deploy: TgiDeploy, choices: Choices) -> Iterator[Finding]:
    yield from _beside_dtype(deploy)
    yield from _method(deploy, choices.precision.method)
    yield from _loader(deploy, choices.placement)
    if choices.precision.method == "exl2" and choices.placement.split.tensor > 1:
        summary = "exl2 weights cannot be sharded"
        yield refusal("parallel.shape", "exl2-splits", summary, fix="Use one GPU, or another format.")


def reads_as_asked(deploy: TgiDeploy) -> bool:
    """Tells whether --quantize names a kernel that reads the stored format, though their names differ."""
    pair = (deploy.request.quantize, deploy.stored_method)
    return pair == ("fp8", "fbgemm_fp8") or (pair == ("gptq", "awq") and deploy.behaviour.converts_awq)


def ignores_method(deploy: TgiDeploy, placement: Placement) -> bool:
    """Tells whether TGI drops the method. It passes only 8-bit bitsandbytes on to transformers."""
    asked = deploy.request.quantize
    if deploy.stored_method or asked not in AT_LOAD or asked == "int8" or _is_refused_for_auto_model(deploy):
        return False
    return placement.device != "cpu" and is_loaded_by_transformers(deploy, placement)


def _loaded_method(deploy: TgiDeploy) -> str | None:
    stored = deploy.stored_method
    return forwarded_method(deploy) or (stored if stored in deploy.behaviour.detected_methods else None)


def _is_refused_for_auto_model(deploy: TgiDeploy) -> bool:
    return not is_implemented(deploy) and _loaded_method(deploy) in NOT_FOR_AUTO_MODELS


def _beside_dtype(deploy: TgiDeploy) -> Iterator[Finding]:
    request, method = deploy.request, forwarded_method(deploy)
    is_allowed = method in BITSANDBYTES_METHODS and deploy.behaviour.dtype_goes_with_bitsandbytes
    if method is None or request.dtype == "auto" or is_allowed:
        return
    if request.quantize:
        summary, why = f"TGI takes no --dtype together with --quantize {method}", []
    else:
        summary = f"TGI takes no --dtype for a checkpoint that is stored in {method}"
        why = ["Its launcher passes that method on as --quantize, and the shards refuse the two together."]
    yield refusal("engine.flags", "dtype-or-quantize", summary, *why, fix="Leave out --dtype.")


def _method(deploy: TgiDeploy, method: str | None) -> Iterator[Finding]:
    asked, behaviour = deploy.request.quantize, deploy.behaviour
    if method is None:
        return
    if method not in (*METHODS.values(), "fbgemm_fp8"):
        summary = f"TGI cannot load {method} weights"
        yield refusal("quant.supported", "method-exists", summary, fix="Use another format or engine.")
    elif (asked == method or method in PACKED) and method not in (*behaviour.methods, "fbgemm_fp8"):
        summary = f"TGI {deploy.version} cannot load {method} weights"
        yield refusal("quant.supported", "method-exists", summary, fix="Upgrade TGI, or use another format.")
    elif method in PACKED and not _loaded_method(deploy):
        summary = f"TGI {deploy.version} does not see by itself that the checkpoint is stored in {method}"
        yield refusal("quant.checkpoint", "method-is-detected", summary, fix=f"Pass --quantize {method}.")


def _loader(deploy: TgiDeploy, placement: Placement) -> Iterator[Finding]:
    family, stored = model_type(deploy), deploy.stored_method
    if _is_refused_for_auto_model(deploy):
        yield refusal(
            "quant.supported",
            "method-needs-own-code",
            f"TGI cannot run {family} in {_loaded_method(deploy)}",
            "It has no code of its own for that model type, and refuses this method for one that transformers runs.",
            fix="Use 16-bit weights, --quantize bitsandbytes, or another engine.",
        )
    elif ignores_method(deploy, placement):
        summary = f"TGI will ignore {deploy.request.quantize}, and load 16-bit weights"
        why = f"It leaves {family} to transformers here, and passes on only 8-bit bitsandbytes."
        yield caution("quant.supported", "method-is-applied", summary, why, fix="Use --quantize bitsandbytes.")
    elif stored in BITSANDBYTES_METHODS and not is_loaded_by_transformers(deploy, placement):
        yield refusal(
            "quant.checkpoint",
            "reads-stored-scales",
            f"TGI cannot load a checkpoint that is stored in bitsandbytes' {stored}",
            "It only quantizes 16-bit weights while it loads them, and never reads stored scales.",
            fix="Serve the 16-bit checkpoint that this one was made from, with --quantize.",
        )
