"""The dtype that the engine will really use."""

from collections.abc import Iterator

from doctor.facts import Facts, Finding, Fix, dotted, failed, passed, warned
from doctor.plugin import check

BFLOAT16_CAPABILITY = (8, 0)


@check("dtype.supported", explained_by=["gpu.driver", "gpu.visible"])
def check_device_runs_dtype(facts: Facts) -> Iterator[Finding]:
    """Can the device run the dtype that the engine will really use?

    NVIDIA GPUs have bfloat16 hardware from compute capability 8.0. Below that, some engines refuse it and others
    emulate it slowly.
    """
    plan = facts.plan
    findings = plan.objections_to("dtype.supported")
    too_old = {gpu.name: gpu.capability for gpu in plan.gpus if gpu.capability and gpu.capability < BFLOAT16_CAPABILITY}
    for name, capability in too_old.items() if plan.dtype == "bfloat16" else ():
        summary = f"bfloat16 needs compute capability {dotted(BFLOAT16_CAPABILITY)}; {name} has {dotted(capability)}"
        fix = Fix("Use float32: this model overflows in float16." if plan.float16_unsafe else "Use float16 or float32.")
        if plan.emulates_bfloat16:
            yield warned(summary, "torch will emulate it, slowly.", fix=fix, subject=name)
        else:
            yield (failed if plan.rules_are_current else warned)(summary, fix=fix, subject=name)
    if findings or not (too_old and plan.dtype == "bfloat16"):
        yield from findings or [passed(f"{plan.dtype} runs on this device")]


@check("dtype.overflow", explained_by=["dtype.supported"])
def check_dtype_will_not_overflow(facts: Facts) -> Iterator[Finding]:
    """Will the model overflow in that dtype?

    float16 ends at 65,504. A model trained in bfloat16 may pass that, and then answers "!!!!" or nothing, with no
    error. Families known to do so fail; other bfloat16 checkpoints get a warning.
    """
    plan, shape = facts.plan, facts.shape
    if shape is None:
        return
    fix = Fix("Run it in bfloat16, or in float32 on a GPU that has no bfloat16.")
    if plan.dtype != "float16":
        yield passed(f"{plan.dtype} has the range of float32" if plan.dtype != "float32" else "float32 is wide enough")
    elif plan.float16_unsafe:
        symptom = "Its activations pass 65,504 and become NaN, so it answers with nothing or with '!!!!'."
        yield failed(f"{shape.model_type} models overflow in float16", symptom, fix=fix)
    elif shape.dtype == "bfloat16":
        cause = "You asked for float16." if facts.request.dtype == "float16" else f"{plan.engine} chooses float16 here."
        yield warned("A bfloat16 checkpoint will run in float16, where it may overflow", cause, fix=fix)
    else:
        yield passed(f"The checkpoint is {shape.dtype}, and its family is not known to overflow")
