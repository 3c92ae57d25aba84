"""bitsandbytes' native library. A clean import proves nothing: a failed load is replaced by a stub."""

from collections.abc import Iterator

from doctor.facts import Facts, Finding, Fix, failed, passed, skipped, warned
from doctor.facts.plan import BitsandbytesLibrary
from doctor.plugin import check

FIRST_WITH_CPU_BACKEND = (0, 46)


@check("bitsandbytes.build", explained_by=["gpu.driver", "gpu.visible", "engine.packages"])
def check_bitsandbytes_picks_a_usable_library(facts: Facts) -> Iterator[Finding]:
    """Will bitsandbytes pick a library that exists and suits the device?

    It chooses by torch's CUDA or ROCm version, or by BNB_CUDA_VERSION. Releases before 0.50 need an exact match.
    """
    library, stack = facts.plan.bitsandbytes, facts.stack
    if library is None:
        return
    if "bitsandbytes" in stack.packages and stack.torch:
        yield _judge(library, stack.torch.version, facts)
    else:
        yield skipped("bitsandbytes and torch are not both installed")


def _judge(library: BitsandbytesLibrary, torch: str, facts: Facts) -> Finding:
    stack, file = facts.stack, library.file
    installed = f"bitsandbytes {stack.packages['bitsandbytes']}"
    builds = [name.removeprefix("libbitsandbytes_").partition(".")[0] for name in stack.bitsandbytes_libraries]
    shipped = f"It ships: {', '.join(builds) or 'no native library'}."
    upgrade = stack.pip("install -U bitsandbytes")
    unset = Fix("Unset it.", f"unset {library.override.partition('=')[0]}") if library.override else None
    if unset and library.chosen_by == "invalid-override":
        return failed(f"{library.override} is not valid: it takes digits only, such as 124", shipped, fix=unset)
    if library.chosen_by == "no-gpu" and facts.plan.device in ("cuda", "rocm"):
        summary = f"{installed} will load its CPU library, because torch sees no GPU"
        return failed(summary, fix=Fix("Install a build of torch for this GPU."), subject=file)
    if library.chosen_by == "no-gpu" and stack.has_before("bitsandbytes", FIRST_WITH_CPU_BACKEND):
        return failed(f"{installed} runs only on NVIDIA GPUs", fix=Fix("Upgrade it.", upgrade), subject=file)
    if file not in stack.bitsandbytes_libraries:
        why = f"{library.override} names it." if library.override else f"It follows torch {torch}."
        fix = unset or Fix("Upgrade bitsandbytes, or install a torch that matches one of its builds.", upgrade)
        return failed(f"{installed} will look for {file}, which it does not have", why, shipped, fix=fix, subject=file)
    if library.chosen_by == "nearest":
        return warned(f"{installed} has no build for torch {torch}, and will load {file}", shipped, subject=file)
    return passed(f"{installed} will load {file}", subject=file)
