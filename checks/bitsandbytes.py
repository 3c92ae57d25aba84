"""bitsandbytes' native library. A clean import proves nothing: a failed load is replaced by a stub."""

from collections.abc import Iterator

from doctor.facts import Facts, Finding, Fix, failed, passed, skipped, warned
from doctor.plugin import check

FIRST_WITH_CPU_BACKEND = (0, 46)


@check("bitsandbytes.build", explained_by=["gpu.driver", "gpu.visible", "engine.packages"])
def check_bitsandbytes_picks_a_usable_library(facts: Facts) -> Iterator[Finding]:
    """Will bitsandbytes pick a library that exists and suits the device?

    It chooses by torch's CUDA or ROCm version, or by BNB_CUDA_VERSION. Releases before 0.50 need an exact match.
    """
    library, stack, device = facts.plan.bitsandbytes, facts.stack, facts.plan.device
    if library is None:
        return
    if "bitsandbytes" not in stack.packages or stack.torch is None:
        yield skipped("bitsandbytes and torch are not both installed")
        return
    installed = f"bitsandbytes {stack.packages['bitsandbytes']}"
    builds = [name.removeprefix("libbitsandbytes_").partition(".")[0] for name in stack.bitsandbytes_libraries]
    shipped = f"It ships: {', '.join(builds) or 'no native library'}."
    upgrade = stack.pip("install -U bitsandbytes")
    unset = Fix("Unset it.", f"unset {library.override.partition('=')[0]}") if library.override else None
    if unset and library.chosen_by == "invalid-override":
        yield failed(f"{library.override} is not valid: it takes digits only, such as 124", shipped, fix=unset)
    elif library.chosen_by == "no-gpu" and device in ("cuda", "rocm"):
        summary = f"{installed} will load its CPU library, because torch sees no GPU"
        yield failed(summary, fix=Fix("Install a build of torch for this GPU."), subject=library.file)
    elif library.chosen_by == "no-gpu" and stack.has_before("bitsandbytes", FIRST_WITH_CPU_BACKEND):
        yield failed(f"{installed} runs only on NVIDIA GPUs", fix=Fix("Upgrade it.", upgrade), subject=library.file)
    elif library.file not in stack.bitsandbytes_libraries:
        yield failed(
            f"{installed} will look for {library.file}, which it does not have",
            f"{library.override} names it." if library.override else f"It follows torch {stack.torch.version}.",
            shipped,
            fix=unset or Fix("Upgrade bitsandbytes, or install a torch that matches one of its builds.", upgrade),
            subject=library.file,
        )
    elif library.chosen_by == "nearest":
        summary = f"{installed} has no build for torch {stack.torch.version}, and will load {library.file}"
        yield warned(summary, shipped, subject=library.file)
    else:
        yield passed(f"{installed} will load {library.file}", subject=library.file)
