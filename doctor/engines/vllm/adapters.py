"""Adapters that vLLM loads without a word, and applies to no layer."""

from collections.abc import Iterable

from doctor.engines.vllm.behaviour import VllmDeploy
from doctor.facts import Finding, Fix, failed
from doctor.facts.model import Model, TensorGroup

PEFT_PREFIX, TEXT_LAYERS = "base_model.model.", "model.layers.*."
FIX = Fix("Serve the model that the adapter was trained on, or rename its tensors after this model's.")


def unapplied_adapter(deploy: VllmDeploy, adapter: Model) -> Finding | None:
    """Matches whole names as lora/model_manager.py does, in a plain text model. It maps the names of any other."""
    tensors, targets = deploy.model.tensors if deploy.model else (), _targets(adapter)
    is_plain_text = {group.name.startswith(TEXT_LAYERS) for group in tensors if group.indices} == {True}
    if not is_plain_text or not targets or any(".experts" in name for name, _ in targets):
        return None
    modules = _places((group.name.rpartition(".")[0], group) for group in tensors)
    # As an embedder, a model also takes an adapter that was trained without its head.
    prefixes = ("", "model.") if _may_embed(deploy) else ("",)
    if _places((prefix + name, group) for name, group in targets for prefix in prefixes) & modules:
        return None
    summary = f"The adapter {adapter.id} matches no layer of the model, so vLLM would serve the model without it"
    evidence = f"It adapts {targets[0][0]} (layers {targets[0][1].indices or 'none'}), which the model lacks."
    return failed(summary, evidence, fix=FIX, subject=adapter.id, id="model.files")


def _targets(adapter: Model) -> list[tuple[str, TensorGroup]]:
    halves = [group for group in (adapter.adapter.tensors if adapter.adapter else ()) if ".lora_A" in group.name]
    return [(group.name.replace(PEFT_PREFIX, "").partition(".lora_A")[0], group) for group in halves]


def _may_embed(deploy: VllmDeploy) -> bool:
    flags = deploy.request.launch.flags if deploy.request.launch else ()
    is_causal = deploy.shape is not None and deploy.shape.task == "causal"
    has_sentence_config = deploy.model is not None and deploy.model.sentence_limit is not None
    return not is_causal or has_sentence_config or not {"--runner", "--convert", "--task"}.isdisjoint(flags)


def _places(modules: Iterable[tuple[str, TensorGroup]]) -> set[tuple[str, int]]:
    return {(name, layer) for name, group in modules for layer in group.layers or [0]}
