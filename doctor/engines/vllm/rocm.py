"""What vLLM refuses on AMD's GPUs. From platforms/rocm.py."""

from collections.abc import Iterator

from doctor.engines.common import rocm
from doctor.engines.objections import caution, refusal
from doctor.engines.parts import Choices
from doctor.engines.vllm.behaviour import VllmDeploy
from doctor.facts import Finding
from doctor.facts.plan import Quantization

ALIASES = {"auto-round": ("inc",), "modelopt": ("modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed")}
INSTINCT = ("gfx90a", "gfx942", "gfx950")  # its on_gfx9


def rocm_objections(deploy: VllmDeploy, choices: Choices, has_plugin: bool) -> Iterator[Finding]:
    """Judges a deploy on ROCm. A plugin can add a method to those that the platform allows."""
    targets = {gpu.gfx_target for gpu in choices.placement.gpus if gpu.gfx_target}
    yield from _platform(deploy)
    yield from _attention(deploy, choices.kernels.attention_name.lower(), targets)
    if quantization := choices.precision.quantization:
        refused = None if has_plugin else _method(deploy, quantization, targets)
        if finding := refused or rocm.number_format_finding(deploy, choices, quantization):
            yield finding


def _platform(deploy: VllmDeploy) -> Iterator[Finding]:
    hip, cuda = (deploy.machine.masks.get(f"{runtime}_VISIBLE_DEVICES") for runtime in ("HIP", "CUDA"))
    if hip and cuda and hip != cuda:
        summary = f"HIP_VISIBLE_DEVICES={hip!r} and CUDA_VISIBLE_DEVICES={cuda!r} differ, which vLLM refuses"
        yield refusal("gpu.visible", "masks-agree", summary, fix="Set only HIP_VISIBLE_DEVICES.")
    torch = deploy.stack.torch
    if deploy.is_installed and torch and torch.hip and "amdsmi" not in deploy.stack.packages:
        summary = "vLLM finds AMD's GPUs through the amdsmi package, which was not found"
        fix = "Install the one that comes with ROCm, from /opt/rocm/share/amd_smi."
        yield caution("engine.packages", "amdsmi-is-installed", summary, fix=fix)


def _attention(deploy: VllmDeploy, name: str, targets: set[str]) -> Iterator[Finding]:
    behaviour, fix = deploy.behaviour, "Leave the back end to vLLM."
    if deploy.shape and deploy.shape.index_dim and not behaviour.rocm_has_sparse_attention:
        summary = f"vLLM {deploy.version} has no sparse attention on ROCm"
        yield refusal("attention.supported", "sparse-runs-on-rocm", summary, fix="Upgrade vLLM.")
    if name.startswith("flash_attention") and behaviour.rocm_refuses_flash:
        summary = f"vLLM {deploy.version} refuses the back end FLASH_ATTN on ROCm"
        yield refusal("attention.supported", "flash-runs-on-rocm", summary, fix=fix)
    if name == "rocm_aiter_fa" and (others := sorted(targets - set(behaviour.aiter_flash_targets))):
        summary = f"ROCM_AITER_FA runs on {', '.join(behaviour.aiter_flash_targets)}, not on {others[0]}"
        yield refusal("attention.supported", "aiter-suits-card", summary, fix=fix)
    elif name.startswith("rocm_aiter"):
        yield from rocm.missing_aiter(deploy, name.upper())


def _method(deploy: VllmDeploy, quantization: Quantization, targets: set[str]) -> Finding | None:
    is_on_instinct = rocm.method_name(quantization) == "bitsandbytes" and bool(targets & set(INSTINCT))
    if is_on_instinct and deploy.behaviour.instinct_refuses_bitsandbytes:
        summary = f"vLLM {deploy.version} refuses bitsandbytes on Instinct cards"
        return refusal("quant.supported", "method-runs-on-rocm", summary, fix="Use vLLM 0.17, or FP8, AWQ or GPTQ.")
    return rocm.method_refusal(deploy, quantization, deploy.behaviour.rocm_lacks, ALIASES)
