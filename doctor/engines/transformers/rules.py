"""The settings that transformers refuses, or quietly does not honour."""

from collections.abc import Iterator

from doctor.engines.common.models import model_objections
from doctor.engines.common.settings import length_objections
from doctor.engines.objections import caution, refusal
from doctor.engines.parts import Choices
from doctor.engines.transformers.behaviour import TransformersDeploy
from doctor.engines.transformers.defaults import AT_LOAD, ATTENTION, fuses_experts
from doctor.engines.transformers.hub_kernels import offline_objections
from doctor.engines.transformers.packages import FLASH_PACKAGES, uses_hub_kernel
from doctor.facts import Finding, Fix
from doctor.facts.model import Model
from doctor.facts.plan import BITSANDBYTES_METHODS, Quantization

OTHER_KERNEL = "Choose another kernel with --attention."


def objections(deploy: TransformersDeploy, choices: Choices) -> Iterator[Finding]:
    model, device, shards = deploy.model, choices.placement.device, deploy.request.num_shard or 1
    yield from length_objections(deploy)
    if device in ("cpu", "mps") and shards > 1:
        summary = f"A {device} deploy cannot be split into {shards} shards"
        yield refusal("engine.flags", "shards-need-gpus", summary, fix="Leave out --num-shard.", basis="observed")
    yield from _attention(deploy, choices)
    yield from offline_objections(deploy, device)
    yield from model_objections(deploy, AT_LOAD)
    if model and model.shape and not model.is_gguf and (quantization := choices.precision.quantization):
        yield from _quantizer(deploy, quantization.method)
        yield from _unconverted_layers(deploy, model, quantization)


def _attention(deploy: TransformersDeploy, choices: Choices) -> Iterator[Finding]:
    name = choices.kernels.attention_name
    if name not in ATTENTION:
        summary, known = f"transformers has no attention kernel called {name}", f"It has {', '.join(ATTENTION)}."
        yield refusal("attention.supported", "back-end-exists", summary, known, fix=OTHER_KERNEL)
    elif deploy.model and deploy.shape and _implements(deploy.model, name) is False:
        summary = f"transformers {deploy.version} does not implement {name} for {deploy.shape.model_type}"
        yield refusal("attention.supported", "model-has-back-end", summary, fix=OTHER_KERNEL, basis="observed")
    if uses_hub_kernel(deploy, name) and choices.placement.device != "cpu":
        package = FLASH_PACKAGES[name]
        summary = f"{package} is not installed, so transformers will download a kernel from the Hub at start-up"
        fix = Fix("Install it if the server has no network.", deploy.stack.pip(f"install {package}"))
        yield caution("attention.supported", "kernel-is-installed", summary, fix=fix)


def _implements(model: Model, attention: str) -> bool | None:
    implementation = model.implementation
    if implementation is None or model.remote_code:
        return None
    if attention in FLASH_PACKAGES:
        return implementation.flash_attention
    return {"sdpa": implementation.sdpa, "flex_attention": implementation.flex_attention}.get(attention)


def _quantizer(deploy: TransformersDeploy, method: str) -> Iterator[Finding]:
    known = deploy.stack.transformers_quantizers
    if not known or method in (*known, *BITSANDBYTES_METHODS):
        return
    summary = f"transformers {deploy.version} cannot load {method} weights"
    if method == "undeclared":
        summary = "config.json's quantization_config names no quant_method"
    upgrade, evidence = deploy.stack.pip("install -U transformers"), f"It knows {', '.join(known)}."
    fix = Fix("Upgrade transformers, or use an engine that has this format.", upgrade)
    yield refusal("quant.supported", "method-exists", summary, evidence, fix=fix, basis="observed")


def _unconverted_layers(deploy: TransformersDeploy, model: Model, quantization: Quantization) -> Iterator[Finding]:
    custom = model.implementation.custom_linears if model.implementation else ()
    if quantization.at_load and quantization.method in BITSANDBYTES_METHODS and (custom or fuses_experts(model)):
        layers = ", ".join(custom) or "the experts"
        yield caution(
            "quant.supported",
            "layers-convert",
            f"Much of this model will not be in {quantization.method}",
            f"transformers {deploy.version} converts only plain linear layers, and leaves out {layers}.",
            fix="Use a checkpoint that is already quantized.",
            basis="observed",
        )
