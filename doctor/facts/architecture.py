"""What a kind of GPU can do. An answer of None means that it is not known."""

import re

from doctor.facts.base import Fact, MajorMinor

TURING, AMPERE, ADA, HOPPER, BLACKWELL = (7, 5), (8, 0), (8, 9), (9, 0), (10, 0)
# CDNA, and RDNA from its third generation, have matrix instructions for it.
AMD_WITH_BFLOAT16 = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")
AMD_WITH_FP8 = ("gfx94", "gfx95", "gfx117", "gfx12")
AMD_WITHOUT_FP8 = ("gfx8", "gfx90", "gfx10", "gfx110", "gfx115")
# The processors that run each generic target's code. From "AMDGPU Generic Processors" in LLVM's AMDGPUUsage.rst.
AMD_FAMILIES = {
    "gfx9-generic": "gfx90[02469c]",
    "gfx9-4-generic": "gfx94[012]|gfx950",
    "gfx10-1-generic": "gfx101[0-3]",
    "gfx10-3-generic": "gfx103[0-6]",
    "gfx11-generic": "gfx11[05][0-3]",
    "gfx12-generic": "gfx120[01]",
    "gfx12-5-generic": "gfx125[01]",
}


class Architecture(Fact, frozen=True):
    """An architecture of which nothing is known. Each vendor's answers what it can."""

    def reaches(self, capability: MajorMinor) -> bool | None:
        """Tells whether it meets a requirement that is stated as one of NVIDIA's compute capabilities."""
        return None

    def is_below(self, capability: MajorMinor) -> bool:
        """Tells whether it is known to fall short of that requirement."""
        return self.reaches(capability) is False

    @property
    def is_hopper(self) -> bool:
        return False

    @property
    def is_datacenter_blackwell(self) -> bool:
        return False

    @property
    def has_bfloat16(self) -> bool | None:
        return self.reaches(AMPERE)

    @property
    def has_fp8(self) -> bool | None:
        return self.reaches(ADA)

    @property
    def fp8_type(self) -> str:
        """Gives torch's name for the FP8 that it computes in, if it has one."""
        return "float8_e4m3fn"


class CudaArchitecture(Architecture, frozen=True):
    capability: MajorMinor

    def reaches(self, capability: MajorMinor) -> bool:
        return self.capability >= capability

    @property
    def is_hopper(self) -> bool:
        return self.capability[0] == HOPPER[0]

    @property
    def is_datacenter_blackwell(self) -> bool:
        """Tells B200's kind from the workstation and GeForce cards, which are 12.x and run other kernels."""
        return self.capability[0] == BLACKWELL[0]


class AmdArchitecture(Architecture, frozen=True):
    target: str  # such as gfx942

    @classmethod
    def numbered(cls, major: int, minor: int, stepping: int) -> "AmdArchitecture":
        return cls(f"gfx{major}{minor:x}{stepping:x}")

    @property
    def generation(self) -> str:
        return self.target[:-2]

    @property
    def family(self) -> str:
        """Names the generic target that it runs, or else itself."""
        return next((name for name, members in AMD_FAMILIES.items() if re.fullmatch(members, self.target)), self.target)

    @property
    def has_bfloat16(self) -> bool | None:
        return True if self.target.startswith(AMD_WITH_BFLOAT16) else None

    @property
    def has_fp8(self) -> bool | None:
        if self.target.startswith(AMD_WITH_FP8):
            return True
        return False if self.target.startswith(AMD_WITHOUT_FP8) else None

    @property
    def fp8_type(self) -> str:
        """Names its FP8 format. MI300 has its own, with another exponent bias and no negative zero."""
        return "float8_e4m3fnuz" if self.target.startswith("gfx94") else super().fp8_type

    @property
    def has_microscaling(self) -> bool:
        """Tells whether it computes in MXFP4 and MXFP8."""
        return self.target.startswith(("gfx95", "gfx125"))
