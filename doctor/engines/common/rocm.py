"""What the serving engines have in common on AMD's GPUs."""

import re
from collections.abc import Collection, Iterator, Mapping

from doctor.engines.deploy import AnyDeploy
from doctor.engines.objections import approval, caution, refusal
from doctor.engines.parts import Choices
from doctor.facts import Finding
from doctor.facts.architecture import AmdArchitecture
from doctor.facts.plan import BITSANDBYTES_METHODS, Quantization

AITER_PACKAGES = {"amd-aiter", "aiter"}
# No list shows whether these load.
UNLISTED_METHODS = ("undeclared", "gguf")
FOUR_BIT_FLOATS = ("mxfp4", "nvfp4")

Aliases = Mapping[str, tuple[str, ...]]  # the other names under which an engine may take a method up


def methods_in(source: str, name: str) -> tuple[str, ...]:
    """Reads the strings of a list in an engine's source, with those that it adds on some cards."""
    statements = re.findall(rf"\b{name}(?:(?:: [\w\[\]]+)? \+?= \[([^\]]*)|\.append\(([^)]*))", source)
    text = re.sub("#.*", "", "\n".join(part for statement in statements for part in statement))
    return tuple(sorted(set(re.findall(r"""["']([\w-]+)["']""", text))))


def method_name(quantization: Quantization) -> str:
    return "bitsandbytes" if quantization.method in BITSANDBYTES_METHODS else quantization.method


def method_refusal(
    deploy: AnyDeploy, quantization: Quantization, lacking: Collection[str], aliases: Aliases
) -> Finding | None:
    """Refuses a method that the engine lacks on ROCm. `lacking` serves where its own list was not read."""
    name, listed = method_name(quantization), deploy.installed.rocm_quantizations if deploy.has_the_release else ()
    names = {name, deploy.request.quantize, *aliases.get(name, ())}
    if name in UNLISTED_METHODS or (names & set(listed) if listed else name not in lacking):
        return None
    return refusal(
        "quant.supported",
        "method-runs-on-rocm",
        f"{deploy.request.engine} {deploy.version} refuses {name} on ROCm",
        *([f"It allows {', '.join(listed)}."] if listed else []),
        fix="Use a checkpoint in FP8, AWQ, GPTQ or 16 bits.",
        basis="observed" if listed else "rule",
    )


def number_format_finding(deploy: AnyDeploy, choices: Choices, quantization: Quantization) -> Finding | None:
    """Compares the formats that the weights compute in with the card's. It gives nothing where it cannot tell."""
    architecture, label = choices.placement.architecture, quantization.label
    if not isinstance(architecture, AmdArchitecture):
        return None
    if any(name in label for name in (*FOUR_BIT_FLOATS, "mxfp8")):
        is_native = architecture.has_microscaling and "nvfp4" not in label
        summary = f"{architecture.target} computes in the formats of {label}"
        return approval("quant.supported", "format-is-native", summary, basis="rule") if is_native else None
    if "fp8" not in label or architecture.has_fp8 is None:
        return None
    if not architecture.has_fp8:
        return _without_fp8(deploy, quantization, architecture)
    converted = ", to which the weights are converted" if architecture.fp8_type.endswith("fnuz") else ""
    summary = f"{architecture.target} computes FP8 in {architecture.fp8_type}{converted}"
    return approval("quant.supported", "format-is-native", summary, basis="rule")


def _without_fp8(deploy: AnyDeploy, quantization: Quantization, architecture: AmdArchitecture) -> Finding:
    """Objects to FP8 on a card without it. Blocks, experts and Radeons may reach Triton, so they only warn."""
    stored = deploy.model.quantization if deploy.model else None
    may_use_triton = bool(stored and stored.block_size) or deploy.has_experts or architecture.generation != "gfx9"
    summary = f"{quantization.label} needs FP8 instructions, which {architecture.target} does not have"
    evidence = "A Triton kernel may emulate them." if may_use_triton else "On ROCm there is no Marlin to fall back on."
    fix = "Use a checkpoint in 16 bits, AWQ or GPTQ, or a card from MI300 or RDNA 4 on."
    return (caution if may_use_triton else refusal)("quant.supported", "fp8-runs-on-rocm", summary, evidence, fix=fix)


def missing_aiter(deploy: AnyDeploy, attention: str) -> Iterator[Finding]:
    """Warns that AITER was not found. AMD's images may hold it as a checkout with no metadata."""
    if deploy.is_installed and not AITER_PACKAGES & deploy.stack.packages.keys():
        summary = f"{attention} attention needs AITER, which was not found"
        yield caution("engine.packages", "aiter-is-installed", summary, fix="Install it, or use Triton's attention.")
