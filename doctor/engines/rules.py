"""Objections that several engines raise in the same way."""

from collections.abc import Collection, Iterator

from doctor.facts import BITSANDBYTES_METHODS, Finding, Fix, Model, Request, Stack, failed, passed, warned


def length_objections(request: Request, *, strict: bool) -> Iterator[Finding]:
    prompt, total = request.max_input_tokens, request.max_total_tokens
    if prompt and total and (prompt >= total if strict else prompt > total):
        yield failed(
            f"The input limit ({prompt:,} tokens) must be {'below' if strict else 'within'} the total ({total:,})",
            "The total counts the prompt and the answer.",
            fix=Fix("Lower --max-input-tokens, or raise --max-total-tokens."),
            id="engine.flags",
        )


def architecture_objections(request: Request, stack: Stack, model: Model) -> Iterator[Finding]:
    """For engines that read the config through transformers."""
    if model.implementation is None or model.shape is None:
        return
    installed, model_type = f"transformers {stack.packages.get('transformers')}", model.shape.model_type
    if model.implementation.known:
        yield passed(f"{installed} knows {model_type}", id="model.architecture")
    elif model.remote_code and request.trust_remote_code:
        yield passed(f"{model_type} is defined by the model's own code, which is trusted", id="model.architecture")
    elif model.remote_code:
        yield failed(
            f"{model_type} needs the model's own code, and --trust-remote-code is not set",
            f"{installed} does not know it. config.json names {', '.join(model.remote_code)}.",
            fix=Fix("Read that code, then pass --trust-remote-code with a pinned --revision."),
            id="model.architecture",
        )
    elif not model_type:
        fix = Fix("Restore the publisher's config.json.")
        yield failed(
            "config.json has no model_type, so no loader can tell what it is", fix=fix, id="model.architecture"
        )
    else:
        saved_by = model.config.get("transformers_version")
        yield failed(
            f"{installed} does not know the model type {model_type}",
            *([f"The checkpoint was saved by transformers {saved_by}."] if saved_by else []),
            fix=Fix("Upgrade transformers, and the engine with it.", stack.pip("install -U transformers")),
            id="model.architecture",
        )


def checkpoint_objections(request: Request, model: Model, at_load: Collection[str]) -> Iterator[Finding]:
    """`at_load` lists the methods that the engine can apply to 16-bit weights."""
    asked, stored = request.quantize, model.quantization.method if model.quantization else None
    if asked is None or asked == stored or (stored is None and asked in at_load):
        return
    if stored is None:
        yield failed(
            f"{asked} was asked for, but the checkpoint is not quantized",
            f"The option describes weights that are already in {asked}: it does not convert them.",
            "config.json has no quantization_config.",
            fix=Fix(f"Use a checkpoint in {asked}, or a method that works while loading: {', '.join(at_load)}."),
            id="quant.checkpoint",
        )
    elif asked in BITSANDBYTES_METHODS and stored in BITSANDBYTES_METHODS:
        yield warned(f"The checkpoint is stored in {stored}, which wins over {asked}", id="quant.checkpoint")
    else:
        fix = Fix("Leave the quantization unset: the checkpoint declares its own.")
        yield failed(f"{asked} was asked for, but the checkpoint is stored in {stored}", fix=fix, id="quant.checkpoint")
