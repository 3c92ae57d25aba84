"""What engines that read Hugging Face checkpoints make of a model."""

from collections.abc import Collection, Iterator

from doctor.engines.deploy import AnyDeploy
from doctor.engines.objections import approval, caution, refusal
from doctor.engines.parts import Lengths
from doctor.facts import BITSANDBYTES_METHODS, Basis, Finding, Fix, Limits, Model, Quantization, Shape

# vLLM refuses float16 for these (config/model.py, 0.11.0 and 0.35.0): their activations pass its largest value.
FLOAT16_UNSAFE = ("gemma2", "gemma3", "gemma3_text", "shieldgemma2", "glm4", "plamo2")
# They need calibration data, so no release can make them while it loads.
CALIBRATED = ("awq", "awq_marlin", "gptq", "gptq_marlin", "marlin", "exl2")
# Kernels that read formats which their names do not show. SGLang lists its own in srt/configs/model_config.py.
FORMATS_READ = {
    **dict.fromkeys(("marlin", "moe_wna16"), ("awq", "gptq")),
    **dict.fromkeys(("w8a8_int8", "w8a8_fp8"), ("compressed-tensors", "compressed_tensors")),
    "petit_nvfp4": ("modelopt",),
}


def overflows_in_float16(shape: Shape | None) -> bool:
    return shape is not None and shape.model_type in FLOAT16_UNSAFE


def scaled_context(shape: Shape | None) -> int | None:
    """Gives the model's limit. Some configs state the length before RoPE scaling and others after it."""
    if shape is None or shape.context is None:
        return None
    if shape.rope_type in ("llama3", "longrope", "su") or "gemma3" in shape.model_type:
        return shape.context
    return max(shape.context, int((shape.rope_original_context or shape.context) * shape.rope_factor))


def lengths_of(deploy: AnyDeploy, usual: int, limit: int | None, refuses_longer: bool, batch_size: int = 1) -> Lengths:
    """`usual` is the length that the engine takes when it is not told."""
    total = deploy.request.max_total_tokens or usual
    crashes = deploy.shape is not None and deploy.shape.learned_positions
    prompt = deploy.request.max_input_tokens or total
    return Lengths(total=total, prompt=prompt, limit=limit, enforced=refuses_longer or crashes, batch_size=batch_size)


def quantization_of(deploy: AnyDeploy, at_load: Collection[str], limits: Limits) -> Quantization | None:
    """The serving engines always quantize bitsandbytes' scales too."""
    stored = deploy.model.quantization if deploy.model else None
    method = deploy.stored_method or deploy.request.quantize
    if method is None:
        return None
    double_quant = stored.double_quant if stored else method in ("nf4", "fp4")
    return Quantization(
        method=method, at_load=not stored and method in at_load, double_quant=double_quant, limits=limits
    )


def model_objections(
    deploy: AnyDeploy, at_load: Collection[str], own_types: Collection[str] = (), basis: Basis = "observed"
) -> Iterator[Finding]:
    """`at_load` lists the methods that the engine applies to 16-bit weights.

    `own_types` are the model types that it reads without transformers, and `basis` is what that list rests on.
    """
    model, shape = deploy.model, deploy.shape
    if model is None or shape is None:
        return
    if model.is_gguf:
        yield Finding(
            id="quant.checkpoint",
            rule="reads-gguf",
            basis="rule",
            status="skip",
            incomplete=True,
            summary=f"GGUF files are not judged for {deploy.request.engine}",
            fix=Fix("Leave out --engine, or name the checkpoint that it was converted from."),
        )
        return
    if shape.model_type in own_types:
        yield approval(
            "model.architecture", "own-model-type", f"{deploy.request.engine} knows {shape.model_type}", basis
        )
    elif model.implementation:
        yield _known_to_transformers(deploy, model, shape.model_type, basis)
    asked = deploy.request.quantize
    yield from _checkpoint_objections(asked, deploy.stored_method or _undeclared_method(model, asked), at_load)


def _known_to_transformers(deploy: AnyDeploy, model: Model, model_type: str, basis: Basis) -> Finding:
    installed, rule = f"transformers {deploy.stack.packages.get('transformers')}", "known-model-type"
    if model.implementation and model.implementation.known:
        return approval("model.architecture", rule, f"{installed} knows {model_type}")
    if model.remote_code and deploy.request.trust_remote_code:
        return approval(
            "model.architecture", rule, f"{model_type} is defined by the model's own code, which is trusted"
        )
    if model.remote_code:
        return refusal(
            "model.architecture",
            "remote-code-is-trusted",
            f"{model_type} needs the model's own code, and --trust-remote-code is not set",
            f"{installed} does not know it. config.json names {', '.join(model.remote_code)}.",
            fix="Read that code, then pass --trust-remote-code with a pinned --revision.",
            basis=basis,
        )
    if not model_type:
        summary = "config.json has no model_type, so no loader can tell what it is"
        return refusal(
            "model.architecture", rule, summary, fix="Restore the publisher's config.json.", basis="observed"
        )
    saved_by = model.config.get("transformers_version")
    return refusal(
        "model.architecture",
        rule,
        f"{installed} does not know the model type {model_type}",
        *([f"The checkpoint was saved by transformers {saved_by}."] if saved_by else []),
        fix=Fix("Upgrade transformers, and the engine with it.", deploy.stack.pip("install -U transformers")),
        basis=basis,
    )


def _checkpoint_objections(asked: str | None, stored: str | None, at_load: Collection[str]) -> Iterator[Finding]:
    if asked is None or (_reads(asked, stored) if stored else asked in at_load):
        return
    basis: Basis = "observed" if asked in CALIBRATED else "rule"
    if stored is None:
        yield refusal(
            "quant.checkpoint",
            "method-needs-checkpoint",
            f"{asked} was asked for, but the checkpoint is not quantized",
            f"The option describes weights that are already in {asked}: it does not convert them.",
            "config.json has no quantization_config.",
            fix=f"Use a checkpoint in {asked}, or a method that works while loading: {', '.join(at_load)}.",
            basis=basis,
        )
    elif asked in BITSANDBYTES_METHODS and stored in BITSANDBYTES_METHODS:
        summary = f"The checkpoint is stored in {stored}, which wins over {asked}"
        yield caution("quant.checkpoint", "method-matches-checkpoint", summary)
    else:
        summary = f"{asked} was asked for, but the checkpoint is stored in {stored}"
        fix = "Leave the quantization unset: the checkpoint declares its own."
        yield refusal("quant.checkpoint", "method-matches-checkpoint", summary, fix=fix, basis=basis)


def _reads(kernel: str, stored: str) -> bool:
    """A kernel's name, such as awq_marlin or moe_wna16, stands for the formats that it reads."""
    if stored in BITSANDBYTES_METHODS:  # its int8 and fp4 are not those of other kernels
        return stored == kernel
    return stored in kernel or stored in FORMATS_READ.get(kernel, ())


def _undeclared_method(model: Model, asked: str | None) -> str | None:
    """Some checkpoints for this kernel have no quantization_config, and rely on the flag."""
    return asked if asked == "w8a8_int8" and any(group.dtype == "I8" for group in model.tensors) else None


def adapter_objections(deploy: AnyDeploy, rank_limit: int | None) -> Iterator[Finding]:
    if deploy.model and deploy.model.adapter:
        yield refusal(
            "engine.flags",
            "model-is-no-adapter",
            f"{deploy.model.id} is an adapter, which {deploy.request.engine} cannot serve as the model",
            fix=f"Serve its base model, and name the adapter with {deploy.flag('adapters')}.",
        )
    for adapter in deploy.companions("adapter"):
        if rank_limit and rank_of(adapter) > rank_limit:
            summary = f"The adapter {adapter.id} has rank {rank_of(adapter)}, and the limit is {rank_limit}"
            fix = f"Raise {deploy.flag('lora_rank')} to its rank or above."
            basis: Basis = "observed" if "lora_rank" in deploy.request.options else "rule"  # a default may change
            yield refusal("engine.flags", "adapter-within-rank", summary, fix=fix, basis=basis)


def rank_of(adapter: Model) -> int:
    return rank if isinstance(rank := adapter.config.get("r"), int) else 0
