"""The dtype that the engine will really use."""

from collections.abc import Iterator

from doctor.facts import Facts, Finding, Fix, failed, passed, skipped, warned
from doctor.facts.architecture import AMPERE
from doctor.facts.base import dotted
from doctor.facts.machine import weakest
from doctor.facts.plan import Plan
from doctor.plugin import check

from .limits import falling_short

AMD_BEFORE_BFLOAT16 = ("gfx8", "gfx900", "gfx906", "gfx90c", "gfx10")
OWN_TYPES = "The engine has no one dtype: each tensor keeps the type that it is stored in"


@check("dtype.supported", explained_by=["gpu.driver", "gpu.visible"])
def check_device_runs_dtype(facts: Facts) -> Iterator[Finding]:
    """Can the device run the dtype that the engine will really use?

    NVIDIA GPUs have bfloat16 hardware from compute capability 8.0. Below that, some engines refuse it and others
    emulate it slowly. AMD's have it from MI100 and RDNA 3.
    """
    plan = facts.plan
    if not plan.computes_in_dtype:
        yield skipped(OWN_TYPES)
        return
    has_it = weakest(plan.gpus).has_bfloat16 if plan.dtype == "bfloat16" and plan.gpus else True
    if has_it:
        yield passed(f"{plan.dtype} runs on this device").by_rule()
    elif has_it is None and plan.gpus[0].gfx_target and plan.gpus[0].gfx_target.startswith(AMD_BEFORE_BFLOAT16):
        summary = f"{plan.gpus[0].name} has no bfloat16 instructions, so kernels will be slow or missing"
        yield warned(summary, fix=_other_dtype(plan)).by_rule()
    elif has_it is None:
        yield skipped(f"Whether {plan.gpus[0].name} has bfloat16 is not known").by_rule()
    else:
        yield from _lacking_bfloat16(plan)


def _other_dtype(plan: Plan) -> Fix:
    return Fix("Use float32: this model overflows in float16." if plan.float16_unsafe else "Use float16 or float32.")


def _lacking_bfloat16(plan: Plan) -> Iterator[Finding]:
    fix = _other_dtype(plan)
    for name, found in falling_short(plan, AMPERE).items():
        summary = f"bfloat16 needs compute capability {dotted(AMPERE)}; {found}"
        if plan.emulates_bfloat16:
            emulated = warned(summary, "torch will emulate it, slowly.", fix=fix, subject=name)
            yield emulated.by_rule("bfloat16-is-emulated")
        else:
            yield failed(summary, fix=fix, subject=name).by_rule("bfloat16-needs-hardware")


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
    if not plan.computes_in_dtype:
        yield skipped(OWN_TYPES)
    elif plan.dtype != "float16":
        yield passed(f"{plan.dtype} has the range of float32" if plan.dtype != "float32" else "float32 is wide enough")
    elif plan.float16_unsafe:
        symptom = "Its activations pass 65,504 and become NaN, so it answers with nothing or with '!!!!'."
        yield failed(f"{shape.model_type} models overflow in float16", symptom, fix=fix).by_rule()
    elif shape.dtype == "bfloat16":
        cause = "You asked for float16." if facts.request.dtype == "float16" else f"{plan.engine} chooses float16 here."
        yield warned("A bfloat16 checkpoint will run in float16, where it may overflow", cause, fix=fix)
    else:
        yield passed(f"The checkpoint is {shape.dtype}, and its family is not known to overflow").by_rule()
