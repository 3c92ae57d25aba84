"""Objections and limits that several engines share."""

from collections.abc import Collection, Iterator

from doctor.engines.deploy import Deploy
from doctor.facts import (
    BITSANDBYTES_METHODS,
    Device,
    Finding,
    Fix,
    Limits,
    Model,
    Plan,
    Quantization,
    Request,
    Stack,
    failed,
    passed,
    unanswered,
    warned,
)

GPUS: tuple[Device, ...] = ("cuda", "rocm")
SIXTEEN_BITS = ("float16", "bfloat16")
FLASH = Limits(devices=GPUS, min_capability=(8, 0), dtypes=SIXTEEN_BITS, max_head_dim=256)


def refusal(check_id: str, summary: str, *evidence: str, fix: str) -> Finding:
    return failed(summary, *evidence, fix=Fix(fix), id=check_id)


def length_objections(deploy: Deploy) -> Iterator[Finding]:
    prompt, total = deploy.request.max_input_tokens, deploy.request.max_total_tokens
    if prompt and total and prompt > total:
        yield refusal(
            "engine.flags",
            f"The input limit ({prompt:,} tokens) must be within the total ({total:,})",
            "The total counts the prompt and the answer.",
            fix="Lower --max-input-tokens, or raise --max-total-tokens.",
        )


def unsupported_settings(deploy: Deploy, *names: str) -> Iterator[Finding]:
    """Settings of the doctor's that this engine has no equal of."""
    for name in names:
        if getattr(deploy.request, name) not in (None, "auto"):
            summary = f"{deploy.request.engine} has no setting like {deploy.flag(name)}, so it was left out"
            yield warned(summary, id="engine.flags")


def model_objections(deploy: Deploy, at_load: Collection[str], own_types: Collection[str] = ()) -> Iterator[Finding]:
    """For engines that read Hugging Face checkpoints. `at_load` lists the methods that they apply to 16-bit weights."""
    model = deploy.model
    if model is None or model.shape is None:
        return
    if model.is_gguf:
        fix = Fix("Pass --engine llama.cpp, or name the checkpoint that it was converted from.")
        yield unanswered("GGUF files are judged for llama.cpp alone", fix=fix, id="quant.checkpoint")
        return
    if model.shape.model_type in own_types:
        yield passed(f"{deploy.request.engine} knows {model.shape.model_type}", id="model.architecture")
    else:
        yield from _architecture_objections(deploy.request, deploy.stack, model)
    yield from _checkpoint_objections(deploy.request, model, at_load)


def shard_objections(
    deploy: Deploy, plan: Plan, *, replicates_kv_heads: bool, expert_groups: int | None = None
) -> Iterator[Finding]:
    """`expert_groups` is how many sets of GPUs get whole experts, where a split can break their FP8 blocks."""
    shape, shards = deploy.shape, plan.tensor_parallel
    if shape is None or shards == 1 or not shape.heads:
        return
    stored = deploy.model.quantization if deploy.model else None
    group = stored and (stored.block_size or (stored.group_size if stored.method != "mxfp4" else None))

    def problem(count: int) -> str | None:
        ways = max(count * plan.attention_parallel // shards, 1)
        if shape.heads % ways:
            return f"{shape.heads} attention heads cannot be split across {ways} GPUs"
        replicated = shape.kv_heads == 1 or (replicates_kv_heads and ways % shape.kv_heads == 0)
        if shape.kv_heads % ways and not (replicated or shape.latent_dim):
            return f"{shape.kv_heads} KV heads cannot be split across {ways} GPUs"
        # Experts have kernels that shrink their groups, or that keep each expert whole.
        widths = () if shape.experts else (shape.intermediate, shape.heads * shape.value_dim)
        for width in widths:
            if width % count:
                return f"A layer {width:,} wide cannot be split across {count} GPUs"
            if group and width % group == 0 and width // count % group:
                return f"A layer {width:,} wide, split across {count} GPUs, breaks the quantization groups of {group}"
        if stored and stored.block_size and shape.experts and expert_groups:
            whole = shape.expert_intermediate % stored.block_size == 0
            if whole and shape.expert_intermediate // max(count // expert_groups, 1) % stored.block_size:
                return f"Experts split across {count} GPUs break the FP8 blocks of {stored.block_size}"
        return None

    if summary := problem(shards):
        counts = ", ".join(str(count) for count in range(1, max(shards, 8) + 1) if not problem(count))
        yield refusal("parallel.shape", summary, fix=f"Set {deploy.flag('num_shard')} to one of {counts}.")


def adapter_objections(deploy: Deploy, rank_limit: int | None) -> Iterator[Finding]:
    if deploy.model and deploy.model.adapter:
        yield refusal(
            "engine.flags",
            f"{deploy.model.id} is an adapter, which {deploy.request.engine} cannot serve as the model",
            fix=f"Serve its base model, and name the adapter with {deploy.flag('adapters')}.",
        )
    for adapter in deploy.companions("adapter"):
        if rank_limit and rank_of(adapter) > rank_limit:
            summary = f"The adapter {adapter.id} has rank {rank_of(adapter)}, and the limit is {rank_limit}"
            yield refusal("engine.flags", summary, fix=f"Raise {deploy.flag('lora_rank')} to its rank or above.")


def rank_of(adapter: Model) -> int:
    return rank if isinstance(rank := adapter.config.get("r"), int) else 0


def quantization_of(deploy: Deploy, at_load: Collection[str], limits: Limits) -> Quantization | None:
    """The serving engines always quantize bitsandbytes' scales too."""
    stored = deploy.model.quantization if deploy.model else None
    method = deploy.stored_method or deploy.request.quantize
    if method is None:
        return None
    double_quant = stored.double_quant if stored else method in ("nf4", "fp4")
    return Quantization(
        method=method, at_load=not stored and method in at_load, double_quant=double_quant, limits=limits
    )


def _architecture_objections(request: Request, stack: Stack, model: Model) -> Iterator[Finding]:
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


def _checkpoint_objections(request: Request, model: Model, at_load: Collection[str]) -> Iterator[Finding]:
    asked, stored = request.quantize, model.quantization.method if model.quantization else None
    # A kernel's name, such as awq_marlin or moe_wna16, stands for the formats that it reads.
    reads_it = (
        stored and asked and (stored in asked or (asked in ("marlin", "moe_wna16") and stored in ("awq", "gptq")))
    )
    if asked is None or reads_it or (stored is None and asked in at_load):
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
