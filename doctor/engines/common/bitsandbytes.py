"""Which native library bitsandbytes loads. From cextension.py in 0.43.3, 0.49.2 and 0.50.2."""

import re
from typing import NamedTuple

from doctor.facts.machine import Machine
from doctor.facts.plan import BitsandbytesLibrary, Device, Limits
from doctor.facts.stack import Stack, TorchBuild

LIMITS = Limits(min_capability=(6, 0))
FIRST_WITH_FALLBACK = (0, 50)


class _Runtime(NamedTuple):
    """The CUDA or ROCm that torch was built with."""

    name: str
    major: int
    minor: int


def library_for(device: Device, machine: Machine, stack: Stack) -> BitsandbytesLibrary:
    """Chooses the library by the version that torch was built with, and not by the driver or nvcc."""
    suffix = {"windows": ".dll", "darwin": ".dylib"}.get(machine.os, ".so")
    runtime = _runtime(device, stack.torch)
    if runtime is None:
        return BitsandbytesLibrary(f"libbitsandbytes_cpu{suffix}", "no-gpu")
    stem, variable = f"libbitsandbytes_{runtime.name}", f"BNB_{runtime.name.upper()}_VERSION"
    falls_back = stack.release_of("bitsandbytes") >= FIRST_WITH_FALLBACK
    override = stack.env.get(variable)
    if override or (override is not None and falls_back):
        file, setting = f"{stem}{override}{suffix}", f"{variable}={override}"
        return BitsandbytesLibrary(file, "override" if override.isdigit() else "invalid-override", setting)
    minor = _nearest_minor(stem, runtime, stack) if falls_back else runtime.minor
    return BitsandbytesLibrary(
        f"{stem}{runtime.major}{minor}{suffix}", "torch" if minor == runtime.minor else "nearest"
    )


def _runtime(device: Device, torch: TorchBuild | None) -> _Runtime | None:
    if device == "rocm" and torch and torch.hip:
        major, minor, *_ = [*map(int, re.findall(r"\d+", torch.hip)), 0, 0]
        return _Runtime("rocm", major, minor)
    return _Runtime("cuda", *torch.cuda) if device == "cuda" and torch and torch.cuda else None


def _nearest_minor(stem: str, runtime: _Runtime, stack: Stack) -> int:
    same_major = (re.fullmatch(rf"{stem}{runtime.major}(\d+)\.\w+", name) for name in stack.bitsandbytes_libraries)
    minors = [int(match[1]) for match in same_major if match]
    return max((minor for minor in minors if minor <= runtime.minor), default=min(minors, default=runtime.minor))
