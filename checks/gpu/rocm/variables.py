"""The variables that change what ROCm takes a GPU to be."""

import re
from typing import NamedTuple

from doctor.facts import Facts
from doctor.facts.architecture import AmdArchitecture
from doctor.facts.machine import Gpu

OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
THREE_NUMBERS = re.compile(r"\s*(\d{1,9})\.(\d{1,9})\.(\d{1,9})")
LARGEST_NUMBERS = (63, 255, 255)


class Override(NamedTuple):
    name: str
    value: str

    @property
    def architecture(self) -> AmdArchitecture | None:
        """Parses the value as topology.c in libhsakmt does, and gives None for one that ROCm rejects."""
        found = THREE_NUMBERS.fullmatch(self.value)
        numbers = [int(part) for part in found.groups()] if found else []
        if not numbers or any(number > most for number, most in zip(numbers, LARGEST_NUMBERS, strict=True)):
            return None
        return AmdArchitecture.numbered(*numbers)

    def __str__(self) -> str:
        return f"{self.name}={self.value!r}"


def variable(name: str, facts: Facts) -> str | None:
    """Looks a variable up in the command, then in its image, then on the machine."""
    launch = facts.request.launch
    if launch and name in launch.env:
        return launch.env[name]
    if facts.stack.image and name in facts.stack.env:
        return facts.stack.env[name]
    return facts.machine.masks.get(name)


def override_for(gpu: Gpu, facts: Facts) -> Override | None:
    settings = ((name, variable(name, facts)) for name in (f"{OVERRIDE}_{gpu.kfd_node}", OVERRIDE))
    return next((Override(name, value) for name, value in settings if value is not None), None)


def override_value(target: str) -> str:
    """Writes gfx90a as 9.0.10."""
    return f"{target[3:-2]}.{int(target[-2], 16)}.{int(target[-1], 16)}"
