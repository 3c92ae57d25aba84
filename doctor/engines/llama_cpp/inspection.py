"""What the installed build's libraries show."""

import re

from doctor.engines.common.ggml import IN_EVERY_BUILD, contents_of, has_string
from doctor.facts.base import MajorMinor
from doctor.facts.library import Library
from doctor.facts.model import Implementation
from doctor.facts.stack import Stack
from doctor.target import Target

BACK_ENDS = {"cuda": ("cuda", "vulkan"), "rocm": ("hip", "vulkan")}


def implementation(architecture: str, libraries: tuple[Library, ...], target: Target) -> Implementation | None:
    """Looks an architecture up among the strings of the build."""
    for library in libraries:
        if library.title == "libllama" or (library.is_root and not library.title.startswith("lib")):
            with contents_of(target.file(library.path)) as content:
                if content.find(IN_EVERY_BUILD) >= 0:
                    return Implementation(known=has_string(content, architecture))
    return None


def is_cuda_build(stack: Stack) -> bool:
    return any(library.gpu_code or "ggml-cuda" in library.name for library in stack.libraries)


def has_back_end(stack: Stack, device: str) -> bool:
    """Tells whether the build can drive the device. A static one shows that by the libraries that it needs."""
    names = " ".join(library.name for library in stack.libraries)
    is_split = "libggml" in names
    has_it = any(f"ggml-{back_end}" in names for back_end in BACK_ENDS.get(device, ()))
    return not is_split or has_it or device not in BACK_ENDS or is_cuda_build(stack)


def cuda_runtime(stack: Stack) -> MajorMinor | None:
    names = (name for library in stack.libraries for name in library.needs)
    found = next(filter(None, (re.match(r"libcudart\.so\.(\d+)", name) for name in names)), None)
    return (int(found[1]), 0) if found else None
