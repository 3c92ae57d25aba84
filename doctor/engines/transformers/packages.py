"""The packages that transformers' choices need."""

from collections.abc import Iterator

from doctor.engines.common.kernels import needed_by_transformers
from doctor.engines.parts import Choices
from doctor.engines.transformers.behaviour import TransformersDeploy
from doctor.engines.transformers.hub_kernels import uses_hub_kernels
from doctor.facts.model import Model
from doctor.facts.plan import BITSANDBYTES_METHODS, Quantization
from doctor.facts.stack import Requirement

FLASH_PACKAGES = {
    "flash_attention_2": "flash-attn",
    "flash_attention_3": "flash-attn-3",
    "flash_attention_4": "flash-attn-4",
}
OWN_PACKAGE = ("compressed-tensors", "hqq", "aqlm", "eetq", "torchao", "auto-round")  # named as the method is


def requirements(deploy: TransformersDeploy, choices: Choices) -> Iterator[Requirement]:
    quantization, attention = choices.precision.quantization, choices.kernels.attention_name
    minimums = {found.package: found.specifier for found in deploy.stack.transformers_requires}
    yield Requirement("torch", minimums.get("torch", ""), "running the model")
    yield from needed_by_transformers(deploy.stack)
    is_of_unknown_release = deploy.is_installed and not deploy.installed.version
    if uses_hub_kernels(deploy) and not is_of_unknown_release:  # even on the CPU, where it fetches none
        yield Requirement("kernels", minimums.get("kernels", ""), "any load without USE_HUB_KERNELS=0")
    if quantization or choices.placement.gpus_needed > 1:
        yield Requirement("accelerate", "", "quantized weights" if quantization else "several GPUs")
    if deploy.model:
        yield from _for_model(deploy, deploy.model)
    if (package := FLASH_PACKAGES.get(attention)) and not uses_hub_kernel(deploy, attention):
        yield Requirement(package, "", attention, install=f"--no-build-isolation {package}")
    for package in _for_quantizer(deploy, quantization) if quantization else ():
        yield Requirement(package, minimums.get(package, ""), f"{choices.precision.method} weights")


def uses_hub_kernel(deploy: TransformersDeploy, attention: str) -> bool:
    installed, package = deploy.stack.packages, FLASH_PACKAGES.get(attention)
    can_download = deploy.behaviour.downloads_flash_attention and "kernels" in installed
    return package is not None and package not in installed and can_download


def _for_model(deploy: TransformersDeploy, model: Model) -> Iterator[Requirement]:
    if model.checkpoint and model.checkpoint.format == "pickle" and deploy.behaviour.torch_for_pickles:
        yield Requirement("torch", deploy.behaviour.torch_for_pickles, "loading a .bin checkpoint")
    if model.adapter:
        yield Requirement("peft", "", "the adapter")


def _for_quantizer(deploy: TransformersDeploy, quantization: Quantization) -> tuple[str, ...]:
    has_auto_gptq = deploy.behaviour.takes_auto_gptq and "auto-gptq" in deploy.stack.packages
    return {
        **dict.fromkeys(BITSANDBYTES_METHODS, ("bitsandbytes",)),
        **{name: (name,) for name in OWN_PACKAGE},
        "gptq": ("optimum", "auto-gptq" if has_auto_gptq else "gptqmodel"),
        "awq": (deploy.behaviour.awq_package,),
        "mxfp4": ("triton", "kernels") if quantization.at_load else (),
    }.get(quantization.method, ())
