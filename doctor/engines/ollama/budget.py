"""Ollama's budget, once it has moved to RAM the layers for which the GPUs have no room."""

import bisect
from collections.abc import Iterator
from dataclasses import replace

from doctor.engines.common.ggml import PROCESS_BYTES, RAM
from doctor.engines.objections import caution, refusal
from doctor.engines.ollama.back_ends import why_unusable
from doctor.engines.ollama.layout import Layout
from doctor.engines.ollama.options import OllamaDeploy
from doctor.engines.parts import Choices, Memory
from doctor.facts import Finding
from doctor.facts.base import counted

CONTEXT_STEP = 1024


def fitted(deploy: OllamaDeploy, choices: Choices) -> tuple[Choices, Memory]:
    """The choices keep only the GPUs that get a layer."""
    model, shape, placement = deploy.model, deploy.shape, choices.placement
    is_countable = model and shape and shape.layers and model.tensors and model.is_gguf
    has_its_gpus = len(placement.gpus) >= placement.gpus_needed and all(gpu.total_bytes for gpu in placement.gpus)
    if not (model and shape and is_countable and has_its_gpus):
        return choices, Memory()
    if placement.gpus and why_unusable(deploy, placement.device, placement.gpus):
        return choices, Memory()
    layout = Layout(deploy, choices, model, shape, choices.lengths.total)
    budgets = layout.budgets()
    ram = budgets.pop(RAM)
    if used := tuple(placement.gpus[place] for place in budgets):
        choices = replace(choices, placement=replace(placement, gpus=used, gpus_needed=len(used)))
    return choices, Memory(
        budgets=tuple(budgets.values()) if placement.gpus else (ram,),
        when_short="The weights will be read from disk again and again, very slowly.",
        host_ram_bytes=PROCESS_BYTES + ram.reclaimable_bytes if placement.gpus else 0,
        offloaded_bytes=ram.weights_bytes + ram.kv_bytes - ram.reclaimable_bytes if placement.gpus else 0,
        assumptions=(f"{layout.gpu_layers} of {layout.layer_count} layers run on the GPU.",) if placement.gpus else (),
        objections=tuple(_fall_back(layout)),
    )


def _fall_back(layout: Layout) -> Iterator[Finding]:
    is_as_asked = layout.gpu_layers == min(layout.parameters.num_gpu, layout.layer_count)
    if not layout.gpus or is_as_asked or layout.gpu_layers == layout.layer_count:
        return
    lengths = layout.choices.lengths
    load = f"That is for {counted(lengths.batch_size, 'sequence')} of {lengths.total:,} tokens."
    if layout.gpu_layers == 0:
        summary = "No layer fits on the GPU, so Ollama will run on the CPU without a word"
        yield refusal("memory.vram", "layers-fit", summary, load, fix=_fix(layout), basis="observed")
    else:
        summary = f"Only about {layout.gpu_layers} of {layout.layer_count} layers fit on the GPU, so it will be slow"
        rest = "Ollama runs the others on the CPU without a word."
        yield caution("memory.vram", "layers-fit", summary, load, rest, fix=_fix(layout), basis="observed")


def _fix(layout: Layout) -> str:
    lengths = range(CONTEXT_STEP, layout.tokens, CONTEXT_STEP)
    fitting = bisect.bisect(
        lengths, False, key=lambda tokens: replace(layout, tokens=tokens).gpu_layers < layout.layer_count
    )
    if not fitting:
        return "Use a smaller model or quantization, or free the GPU. To accept it, set PARAMETER num_gpu."
    setting = "PARAMETER num_ctx " if layout.parameters.num_ctx else "OLLAMA_CONTEXT_LENGTH="
    fewer = " Or lower OLLAMA_NUM_PARALLEL." if layout.choices.lengths.batch_size > 1 else ""
    return f"All fit with {setting}{lengths[fitting - 1]}.{fewer}"
