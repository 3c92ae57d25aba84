"""Which native library bitsandbytes loads. From cextension.py in 0.43.3, 0.49.2 and 0.50.2."""

import re

from doctor.facts import BitsandbytesLibrary, Device, Limits, Machine, Stack

LIMITS = Limits(min_capability=(6, 0))
FIRST_WITH_FALLBACK = (0, 50)


def library_for(device: Device, machine: Machine, stack: Stack) -> BitsandbytesLibrary:
    """It goes by the version that torch was built with, not by the driver or nvcc."""
    suffix = {"windows": ".dll", "darwin": ".dylib"}.get(machine.os, ".so")
    torch = stack.torch
    if device == "rocm" and torch and torch.hip:
        platform, variable = "rocm", "BNB_ROCM_VERSION"
        major, minor = [*map(int, re.findall(r"\d+", torch.hip)), 0, 0][:2]
    elif device == "cuda" and torch and torch.cuda:
        platform, variable = "cuda", "BNB_CUDA_VERSION"
        major, minor = torch.cuda
    else:
        return BitsandbytesLibrary(f"libbitsandbytes_cpu{suffix}", "no-gpu")

    stem = f"libbitsandbytes_{platform}"
    falls_back = stack.release_of("bitsandbytes") >= FIRST_WITH_FALLBACK
    override = stack.env.get(variable)
    if override or (override is not None and falls_back):
        file, setting = f"{stem}{override}{suffix}", f"{variable}={override}"
        return BitsandbytesLibrary(file, "override" if override.isdigit() else "invalid-override", setting)
    same_major = (re.fullmatch(rf"{stem}{major}(\d+)\{suffix}", name) for name in stack.bitsandbytes_libraries)
    minors = [int(match[1]) for match in same_major if match]
    if falls_back and minors and minor not in minors:
        nearest = max((other for other in minors if other < minor), default=min(minors))
        return BitsandbytesLibrary(f"{stem}{major}{nearest}{suffix}", "nearest")
    return BitsandbytesLibrary(f"{stem}{major}{minor}{suffix}", "torch")
