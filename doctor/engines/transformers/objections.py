"""The settings that transformers refuses, or quietly does not honour."""

from collections.abc import Iterator

from doctor.engines.deploy import Deploy
from doctor.engines.rules import length_objections, model_objections, unsupported_settings
from doctor.engines.transformers import choices
from doctor.engines.transformers.choices import AT_LOAD, ATTENTION, FLASH_PACKAGES
from doctor.facts import (
    BITSANDBYTES_METHODS,
    Finding,
    Fix,
    Model,
    Plan,
    Stack,
    failed,
    warned,
)


def objections(deploy: Deploy, plan: Plan) -> Iterator[Finding]:
    request, stack, model = deploy.request, deploy.stack, deploy.model
    yield from length_objections(deploy)
    yield from unsupported_settings(deploy, "kv_cache_dtype", "gpu_memory_utilization")
    if plan.device in ("cpu", "mps") and (request.num_shard or 1) > 1:
        fix = Fix("Leave out --num-shard.")
        yield failed(
            f"A {plan.device} deploy cannot be split into {request.num_shard} shards", fix=fix, id="engine.flags"
        )
    yield from _attention_objections(plan, stack, model)
    if model is None or model.shape is None:
        return
    yield from model_objections(deploy, AT_LOAD)
    method = plan.quantization.method if plan.quantization else None
    if (
        method
        and stack.transformers_quantizers
        and not model.is_gguf
        and method not in (*stack.transformers_quantizers, *BITSANDBYTES_METHODS)
    ):
        yield failed(
            "config.json's quantization_config names no quant_method"
            if method == "undeclared"
            else f"transformers {plan.engine_version} cannot load {method} weights",
            f"It knows {', '.join(stack.transformers_quantizers)}.",
            fix=Fix(
                "Upgrade transformers, or use an engine that has this format.", stack.pip("install -U transformers")
            ),
            id="quant.supported",
        )
    if plan.quantization and plan.quantization.at_load and method in BITSANDBYTES_METHODS:
        yield from _unconverted_layers(plan, model, method)


def _unconverted_layers(plan: Plan, model: Model, method: str) -> Iterator[Finding]:
    custom = model.implementation.custom_linears if model.implementation else ()
    if custom or choices.fuses_experts(model):
        layers = ", ".join(custom) or "the experts"
        yield warned(
            f"Much of this model will not be in {method}",
            f"transformers {plan.engine_version} converts only plain linear layers, and leaves out {layers}.",
            fix=Fix("Use a checkpoint that is already quantized."),
            id="quant.supported",
        )


def _attention_objections(plan: Plan, stack: Stack, model: Model | None) -> Iterator[Finding]:
    name = plan.attention.name if plan.attention else ""
    implementation = model.implementation if model and not model.remote_code else None
    fix = Fix("Choose another kernel with --attention.")
    if name not in ATTENTION:
        known = f"It has {', '.join(ATTENTION)}."
        yield failed(f"transformers has no attention kernel called {name}", known, fix=fix, id="attention.supported")
    elif model and model.shape and implementation:
        others = {"sdpa": implementation.sdpa, "flex_attention": implementation.flex_attention}
        if (implementation.flash_attention if name in FLASH_PACKAGES else others.get(name)) is False:
            summary = f"transformers {plan.engine_version} does not implement {name} for {model.shape.model_type}"
            yield failed(summary, fix=fix, id="attention.supported")
    if choices.uses_hub_kernel(plan, stack) and plan.device != "cpu":
        yield warned(
            f"{FLASH_PACKAGES[name]} is not installed, so transformers will download a kernel from the Hub at start-up",
            fix=Fix("Install it if the server has no network.", stack.pip(f"install {FLASH_PACKAGES[name]}")),
            id="attention.supported",
        )
