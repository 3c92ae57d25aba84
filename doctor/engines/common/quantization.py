"""What a serving engine makes of a quantization method, and of the schemes that a checkpoint holds."""

from collections.abc import Collection, Iterator, Mapping

from doctor.engines.deploy import AnyDeploy
from doctor.engines.objections import caution, refusal
from doctor.facts.base import MajorMinor
from doctor.facts.finding import Basis, Finding
from doctor.facts.model import Model, Scheme
from doctor.facts.plan import BITSANDBYTES_METHODS, Limits, Quantization
from doctor.models.quantization import undeclared_formats

# The least compute capability of each kernel, or False where a release has none. A key is a method, alone or with a
# scheme: "modelopt nvfp4", "compressed-tensors int4 experts", or with activations, "compressed-tensors int4/fp8".
Floors = Mapping[str, MajorMinor | bool]

# They need calibration data, so no release can make them while it loads.
CALIBRATED = ("awq", "awq_marlin", "gptq", "gptq_marlin", "marlin", "exl2")
# Kernels that read formats which their names do not show. SGLang lists its own in srt/configs/model_config.py.
FORMATS_READ = {
    **dict.fromkeys(("marlin", "moe_wna16"), ("awq", "gptq")),
    **dict.fromkeys(("w8a8_int8", "w8a8_fp8", "auto-round"), ("compressed-tensors", "compressed_tensors")),
    **dict.fromkeys(("petit_nvfp4", "nvfp4_online"), ("modelopt", "fp8")),
    "modelopt_fp4": ("fp8",),
}


def quantization_of(deploy: AnyDeploy, at_load: Collection[str], limits: Limits) -> Quantization | None:
    """Gives the quantization that a serving engine uses. It always quantizes bitsandbytes' scales too."""
    stored = deploy.model.quantization if deploy.model else None
    method = deploy.stored_method or deploy.request.quantize
    if method is None:
        return None
    return Quantization(
        method=method,
        schemes=stored.schemes if stored else (),
        at_load=not stored and method in at_load,
        double_quant=stored.double_quant if stored else method in ("nf4", "fp4"),
        limits=limits,
    )


def kernel_name(deploy: AnyDeploy) -> str:
    """Gives the method under which the engine looks for a kernel."""
    asked = deploy.request.quantize or ""
    if "marlin" in asked or asked.startswith("w8a8"):
        return asked
    is_mixed = deploy.stored_method == "modelopt" and len({scheme.weights for scheme in _schemes(deploy)}) > 1
    return "modelopt_mixed" if is_mixed else deploy.stored_method or asked


def least_capability(deploy: AnyDeploy, floors: Floors) -> MajorMinor | None:
    """Gives the compute capability that the most demanding scheme in the checkpoint needs."""
    return max((floor for _, floor in _floors(deploy, floors) if isinstance(floor, tuple)), default=None)


def scheme_objections(deploy: AnyDeploy, floors: Floors) -> Iterator[Finding]:
    for name, floor in _floors(deploy, floors):
        if floor is False:
            summary = f"{deploy.request.engine} {deploy.version} has no kernel for {name}"
            fix = "Upgrade it, or use a checkpoint in another scheme."
            yield refusal("quant.supported", "scheme-exists", summary, fix=fix)


def _schemes(deploy: AnyDeploy) -> tuple[Scheme, ...]:
    return deploy.model.quantization.schemes if deploy.model and deploy.model.quantization else ()


def _floors(deploy: AnyDeploy, floors: Floors) -> Iterator[tuple[str, MajorMinor | bool]]:
    method = kernel_name(deploy)
    keys = [method]
    for scheme in _schemes(deploy):
        names = (f"{scheme.weights}/{scheme.activations}", scheme.label, scheme.weights)  # the most exact first
        keys.append(next((key for name in names if (key := f"{method} {name}") in floors), method))
    return ((key, floors[key]) for key in dict.fromkeys(keys) if key in floors)


def checkpoint_objections(deploy: AnyDeploy, model: Model, at_load: Collection[str]) -> Iterator[Finding]:
    """Compares the method asked for with the stored one. `at_load` lists those that convert 16-bit weights."""
    asked = deploy.request.quantize
    stored = deploy.stored_method or _undeclared_method(model, asked)
    if stored is None and not model.remote_code and (formats := undeclared_formats(model.tensors)):
        yield refusal(
            "quant.checkpoint",
            "checkpoint-declares-method",
            f"The weights are stored in {' and '.join(formats)}, and nothing in the checkpoint says so",
            "config.json has no quantization_config, and there is no hf_quant_config.json.",
            fix="Restore the publisher's config.json, and any hf_quant_config.json beside it.",
        )
    elif asked and stored is None and asked not in at_load:
        yield _needs_checkpoint(asked, at_load)
    elif asked and stored and not _reads(asked, stored):
        yield _differs(asked, stored)


def _needs_checkpoint(asked: str, at_load: Collection[str]) -> Finding:
    return refusal(
        "quant.checkpoint",
        "method-needs-checkpoint",
        f"{asked} was asked for, but the checkpoint is not quantized",
        f"The option describes weights that are already in {asked}: it does not convert them.",
        "config.json has no quantization_config.",
        fix=f"Use a checkpoint in {asked}, or a method that works while loading: {', '.join(at_load)}.",
        basis=_basis(asked),
    )


def _differs(asked: str, stored: str) -> Finding:
    if asked in BITSANDBYTES_METHODS and stored in BITSANDBYTES_METHODS:
        summary = f"The checkpoint is stored in {stored}, which wins over {asked}"
        return caution("quant.checkpoint", "method-matches-checkpoint", summary)
    summary = f"{asked} was asked for, but the checkpoint is stored in {stored}"
    fix = "Leave the quantization unset: the checkpoint declares its own."
    return refusal("quant.checkpoint", "method-matches-checkpoint", summary, fix=fix, basis=_basis(asked))


def _basis(asked: str) -> Basis:
    return "observed" if asked in CALIBRATED else "rule"


def _reads(kernel: str, stored: str) -> bool:
    """Tells whether a kernel, such as awq_marlin or moe_wna16, reads the stored format."""
    if stored in BITSANDBYTES_METHODS:  # its int8 and fp4 are not those of other kernels
        return stored == kernel
    return stored in kernel or stored in FORMATS_READ.get(kernel, ())


def _undeclared_method(model: Model, asked: str | None) -> str | None:
    """Gives w8a8_int8 for a checkpoint that has no quantization_config, and relies on the flag."""
    return asked if asked == "w8a8_int8" and any(group.dtype == "I8" for group in model.tensors) else None
