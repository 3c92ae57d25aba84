"""Adapters that vLLM loads without a word, and applies to no layer."""

from collections.abc import Iterable, Iterator

from doctor.engines.vllm.behaviour import VllmDeploy
from doctor.facts import Finding, Fix, failed
from doctor.facts.model import TensorGroup

PEFT_PREFIX, TEXT_LAYERS = "base_model.model.", "model.layers.*."
FIX = Fix("Serve the model that the adapter was trained on, or rename its tensors after this model's.")


def unapplied_adapters(deploy: VllmDeploy) -> Iterator[Finding]:
    """It checks only the last part of each name, and then looks modules up by the whole (lora/model_manager.py).

    Only a plain text model is judged: for others it maps the names, in each model's own way.
    """
    tensors = deploy.model.tensors if deploy.model else ()
    numbered = [group for group in tensors if group.indices]
    if not numbered or not all(group.name.startswith(TEXT_LAYERS) for group in numbered):
        return
    modules = _places((group.name.rpartition(".")[0], group) for group in tensors)
    for adapter in deploy.companions("adapter"):
        halves = [group for group in (adapter.adapter.tensors if adapter.adapter else ()) if ".lora_A" in group.name]
        targets = [(group.name.replace(PEFT_PREFIX, "").partition(".lora_A")[0], group) for group in halves]
        if not targets or any(".experts" in name for name, _ in targets) or _places(targets) & modules:
            continue
        summary = f"The adapter {adapter.id} matches no layer of the model, so vLLM would serve the model without it"
        evidence = f"It adapts {targets[0][0]} (layers {targets[0][1].indices or 'none'}), which the model lacks."
        # As an embedder, a model also takes an adapter that was trained without its head.
        suits_an_embedder = _places((f"model.{name}", group) for name, group in targets) & modules
        if not suits_an_embedder or not _may_embed(deploy):
            yield failed(summary, evidence, fix=FIX, subject=adapter.id, id="model.files")


def _may_embed(deploy: VllmDeploy) -> bool:
    flags = deploy.request.launch.flags if deploy.request.launch else ()
    is_causal = deploy.shape is not None and deploy.shape.task == "causal"
    has_sentence_config = deploy.model is not None and deploy.model.sentence_limit is not None
    return not is_causal or has_sentence_config or not {"--runner", "--convert", "--task"}.isdisjoint(flags)


def _places(modules: Iterable[tuple[str, TensorGroup]]) -> set[tuple[str, int]]:
    return {(name, layer) for name, group in modules for layer in group.layers or [0]}
