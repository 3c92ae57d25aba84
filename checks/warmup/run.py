"""The real model: did it load and run as planned?"""

import re
from collections.abc import Iterator

from doctor.facts import Facts, Finding, Fix, failed, passed, warned
from doctor.facts.base import counted
from doctor.facts.plan import Plan
from doctor.facts.runs import Used
from doctor.plugin import check

from ..weights import ONE_CHECKPOINT, missing_weights, some
from .trials import with_trials


@check("warmup.run", depth="warmup")
def check_model_loads_and_runs(facts: Facts) -> Iterator[Finding]:
    """Did the model load and run, as planned?

    A signal, a hang or an exception is filed under the check that owns its cause; this id keeps the rest. What was
    really used is read back from the loaded model, so a silent fallback is a finding.
    """
    warmup = facts.warmup
    if warmup is None:
        return
    if warmup.failure:
        yield with_trials(warmup.failure.finding(), warmup)
    elif warmup.served:
        yield passed(f"{warmup.served.by} answered {counted(warmup.served.answers, 'prompt')}")
    elif warmup.used:
        used = warmup.used
        how = ", ".join(filter(None, (used.quantization, used.dtype, used.attention)))
        yield passed(f"{used.model_class} ran on {', '.join(used.devices)} ({how})")
    if warmup.served and warmup.served.gpu_share is not None and facts.plan.device != "cpu":
        yield from _server_fallback(warmup.served.by, warmup.served.gpu_share)
    if warmup.used:
        yield from _fallbacks(warmup.used, facts.plan)
        yield from _strays(warmup.used)


def _server_fallback(server: str, gpu_share: float) -> Iterator[Finding]:
    if gpu_share == 0:
        fix = Fix("Read the start of its log, which says which GPUs it found and why it passed over any.")
        yield failed(f"{server} fell back to the CPU: it holds none of the model on a GPU", fix=fix, id="gpu.visible")
    elif gpu_share < 1:
        summary = f"{server} holds {gpu_share:.0%} of the model on the GPU, and runs the rest on the CPU"
        yield warned(summary, fix=Fix("Shorten the context, or use a smaller quantization."), id="memory.vram")


def _fallbacks(used: Used, plan: Plan) -> Iterator[Finding]:
    if plan.device != "cpu" and (strays := [device for device in used.devices if device in ("cpu", "meta", "disk")]):
        if len(strays) == len(used.devices):
            yield failed("The model fell back to the CPU", fix=Fix("Make the GPU visible to torch."), id="gpu.visible")
        else:
            yield failed(
                "Part of the model did not fit, and was offloaded", fix=Fix("Use more GPU memory."), id="memory.vram"
            )
    if used.dtype != plan.dtype:
        yield warned(f"It ran in {used.dtype}, not {plan.dtype}", id="dtype.supported")
    if plan.attention and used.attention and used.attention != plan.attention.name:
        yield warned(f"Attention fell back to {used.attention} from {plan.attention.name}", id="attention.supported")
    if plan.quantization and not plan.quantization.dequantized_because and not used.quantized_modules:
        yield warned(f"The weights were dequantized: no layer is in {plan.quantization.method}", id="quant.supported")


def _strays(used: Used) -> Iterator[Finding]:
    if unused := used.unused_weights:
        # Scales and biases that a format or a config leaves out are dropped too, often harmlessly.
        is_grave = any(re.search(r"(proj|mlp\.\w+|lora_[AB](\.default)?)\.weight$", name) for name in unused)
        summary = "The checkpoint holds weights that the model has no place for, and they were dropped"
        yield (failed if is_grave else warned)(summary, some(unused), fix=ONE_CHECKPOINT, id="model.files")
    if zeroed := used.zeroed_weights:
        summary = f"{counted(len(zeroed), 'matrix holds', 'matrices hold')} only zeros, as after an unfinished copy"
        yield warned(
            summary, some(zeroed), fix=Fix("Compare the files' checksums with the publisher's."), id="model.files"
        )
    if missing := used.missing_weights:
        summary = f"The checkpoint lacks {counted(len(missing), 'weight')}, filled in with random numbers"
        yield missing_weights(missing, summary)
