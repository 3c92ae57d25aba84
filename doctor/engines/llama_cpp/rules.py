"""The settings that llama.cpp refuses, or quietly does not honour."""

from collections.abc import Iterator

from doctor.engines.common.ggml import CACHE_BYTES, QUANTIZED_BLOCK, architecture_objections
from doctor.engines.common.settings import length_objections
from doctor.engines.llama_cpp.defaults import cache_types, chosen_gpus, named_devices
from doctor.engines.llama_cpp.inspection import has_back_end
from doctor.engines.llama_cpp.options import PREFIX, LlamaDeploy
from doctor.engines.objections import caution, refusal
from doctor.engines.parts import Choices, Placement
from doctor.errors import did_you_mean
from doctor.facts import Finding
from doctor.facts.request import Launch


def objections(deploy: LlamaDeploy, choices: Choices) -> Iterator[Finding]:
    yield from length_objections(deploy)
    if choices.placement.gpus:
        yield from _devices(deploy, choices.placement)
    yield from _bare_flash_flag(deploy)
    yield from _variables(deploy)
    yield from _cache(deploy)
    yield from _model(deploy)


def _devices(deploy: LlamaDeploy, placement: Placement) -> Iterator[Finding]:
    if not has_back_end(deploy.stack, placement.device):
        summary = "This build of llama.cpp has no back end for the GPU, and will run on the CPU without a word"
        fix = "Install a GPU build, or pass --n-gpu-layers 0 if the CPU is meant."
        yield refusal("gpu.visible", "build-suits-device", summary, fix=fix, basis="observed")
    if len(named_devices(deploy)) > len(chosen_gpus(deploy, placement.device)):
        summary = f"--device {deploy.options.devices} names a GPU that is not here"
        yield refusal("engine.flags", "device-exists", summary, fix="Correct it.", basis="observed")


def _bare_flash_flag(deploy: LlamaDeploy) -> Iterator[Finding]:
    """Refuses --flash-attn without a value in a build that has --fit, which came after the value did."""
    uses = deploy.command_line.uses(deploy.request.launch.arguments if deploy.request.launch else ())
    if "--fit" in deploy.installed.flags and any(use.name == "flash" and not use.values for use in uses):
        summary = "--flash-attn needs a value in this build"
        yield refusal("engine.flags", "flash-takes-value", summary, fix="Write `--flash-attn on`.")


def _variables(deploy: LlamaDeploy) -> Iterator[Finding]:
    """Looks up in the build's own help each variable that the doctor has no flag for. Builds differ in their names."""
    launch, known = deploy.request.launch or Launch(), deploy.installed.variables
    for name in (*launch.unmodelled, *launch.unmodelled_memory) if known else ():
        flag, is_negation = known.get(name), name.replace(f"{PREFIX}NO_", PREFIX) in known
        if name.startswith(PREFIX) and not (flag or is_negation):
            summary, fix = f"This build does not read {name}", f"Correct it, or unset it.{did_you_mean(name, known)}"
            yield caution("engine.flags", "variable-exists", summary, fix=fix, basis="observed", subject=name)
        elif flag and deploy.command_line.name_of(flag):
            summary, fix = f"This build reads {name} as {flag}, which was not counted", f"Write it as {flag}."
            yield caution("engine.flags", "variable-is-counted", summary, fix=fix, basis="observed", subject=name)


def _cache(deploy: LlamaDeploy) -> Iterator[Finding]:
    keys, values = cache_types(deploy)
    head_dim = deploy.shape.head_dim if deploy.shape else 0
    if unknown := [name for name in (keys, values) if name not in CACHE_BYTES]:
        summary = f"llama.cpp has no {unknown[0]} cache"
        yield refusal("engine.flags", "cache-type-exists", summary, fix="Use q8_0, or leave it out.")
    elif CACHE_BYTES[values] < 2 and deploy.options.flash is False:
        summary = "A quantized V cache needs flash attention"
        fix = "Leave out --flash-attn off."
        yield refusal("attention.supported", "quantized-values-need-flash", summary, fix=fix)
    elif head_dim % QUANTIZED_BLOCK and min(CACHE_BYTES[keys], CACHE_BYTES[values]) < 2:
        summary = f"A quantized cache needs heads in blocks of {QUANTIZED_BLOCK}, and these have {head_dim} values"
        yield refusal("engine.flags", "heads-fill-blocks", summary, fix="Leave the cache types at f16.")


def _model(deploy: LlamaDeploy) -> Iterator[Finding]:
    model = deploy.model
    if model and model.tensors and not model.is_gguf:
        fix = "Name a GGUF file, or convert this checkpoint with llama.cpp's convert_hf_to_gguf.py."
        yield refusal("quant.checkpoint", "reads-gguf", "llama.cpp loads GGUF files only", fix=fix, basis="observed")
    elif model and model.is_gguf:
        yield from architecture_objections(model, "llama.cpp", "Name it with --mmproj, beside its model.")
