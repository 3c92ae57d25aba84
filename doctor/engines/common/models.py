"""What engines that read Hugging Face checkpoints make of a model."""

from collections.abc import Callable, Collection, Iterator

from doctor.engines.common.quantization import checkpoint_objections
from doctor.engines.deploy import AnyDeploy
from doctor.engines.objections import approval, refusal
from doctor.engines.parts import Lengths
from doctor.facts.finding import Basis, Finding, Fix, failed
from doctor.facts.model import Model, Shape
from doctor.models.consistency.adapters import adapter_against_base

# vLLM refuses float16 for these (config/model.py, 0.11.0 and 0.35.0): their activations pass its largest value.
FLOAT16_UNSAFE = ("gemma2", "gemma3", "gemma3_text", "shieldgemma2", "glm4", "plamo2")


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
    """Gives the lengths of a deploy. `usual` is the one that the engine takes when it is not told."""
    total = deploy.request.max_total_tokens or usual
    crashes = deploy.shape is not None and deploy.shape.learned_positions
    prompt = deploy.request.max_input_tokens or total
    return Lengths(total=total, prompt=prompt, limit=limit, enforced=refuses_longer or crashes, batch_size=batch_size)


def model_objections(
    deploy: AnyDeploy, at_load: Collection[str], own_types: Collection[str] = (), basis: Basis = "observed"
) -> Iterator[Finding]:
    """Judges the model's type, and its quantization against `at_load`, the methods for 16-bit weights.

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
        summary = f"{deploy.request.engine} knows {shape.model_type}"
        yield approval("model.architecture", "own-model-type", summary, basis)
    elif model.implementation:
        yield _known_to_transformers(deploy, model, shape.model_type, basis)
    elif deploy.record and (listed := set(shape.architectures) & set(deploy.installed.architectures)):
        summary = f"{deploy.looked_up_in} has code for {min(listed)}"
        yield approval("model.architecture", "architecture-is-registered", summary, "record")
    yield from checkpoint_objections(deploy, model, at_load)


def _known_to_transformers(deploy: AnyDeploy, model: Model, model_type: str, basis: Basis) -> Finding:
    installed, rule = f"transformers {deploy.stack.packages.get('transformers')}", "known-model-type"
    if model.implementation and model.implementation.known:
        return approval("model.architecture", rule, f"{installed} knows {model_type}", deploy.basis)
    if model.remote_code and deploy.request.trust_remote_code:
        summary = f"{model_type} is defined by the model's own code, which is trusted"
        return approval("model.architecture", rule, summary)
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
        fix = "Restore the publisher's config.json."
        return refusal("model.architecture", rule, summary, fix=fix, basis="observed")
    saved_by = model.config.get("transformers_version")
    upgrade = None if deploy.record else deploy.stack.pip("install -U transformers")
    return refusal(
        "model.architecture",
        rule,
        f"{installed} does not know the model type {model_type}",
        *([f"The checkpoint was saved by transformers {saved_by}."] if saved_by else []),
        fix=Fix("Upgrade transformers, and the engine with it.", upgrade),
        basis=basis,
    )


def adapter_objections(
    deploy: AnyDeploy, rank_limit: int | None, own_misfit: Callable[[Model], Finding | None] = lambda _: None
) -> Iterator[Finding]:
    """Judges the adapters. `own_misfit` is the engine's stricter test, for one that passes the common one."""
    if deploy.model and deploy.model.adapter:
        yield refusal(
            "engine.flags",
            "model-is-no-adapter",
            f"{deploy.model.id} is an adapter, which {deploy.request.engine} cannot serve as the model",
            fix=f"Serve its base model, and name the adapter with {deploy.flag('adapters')}.",
        )
    for adapter in deploy.companions("adapter"):
        if misfit := _misfit(adapter, deploy.model) or own_misfit(adapter):
            yield misfit
        if rank_limit and rank_of(adapter) > rank_limit:
            summary = f"The adapter {adapter.id} has rank {rank_of(adapter)}, and the limit is {rank_limit}"
            fix = f"Raise {deploy.flag('lora_rank')} to its rank or above."
            basis: Basis = "observed" if "lora_rank" in deploy.request.options else "rule"  # a default may change
            yield refusal("engine.flags", "adapter-within-rank", summary, fix=fix, basis=basis)


def _misfit(adapter: Model, model: Model | None) -> Finding | None:
    """Compares an adapter's tensors with the model's. A start proves nothing: an engine may skip those that misfit."""
    if not (adapter.adapter and model and model.checkpoint) or model.is_gguf:
        return None
    if any("consolidated" in name for name in model.checkpoint.weight_files):  # Mistral's names are mapped at load
        return None
    for problem in adapter_against_base(adapter.adapter.tensors, model.tensors):
        summary = f"The adapter {adapter.id} does not fit the model: {problem}"
        fix = Fix("Serve the model that the adapter was trained on.")
        return failed(summary, fix=fix, subject=adapter.id, id="model.files")
    return None


def rank_of(adapter: Model) -> int:
    return rank if isinstance(rank := adapter.config.get("r"), int) else 0
