"""What a compiled library needs from the CPU, the GPU and the loader. True on any machine."""

from typing import Literal

from doctor.facts.base import Fact, MajorMinor

LinkKind = Literal["library", "version", "symbol"]
# What makes the loader fail on a file: it is cut short, or is not for this kind of machine.
Defect = Literal["truncated", "foreign"]


class InstructionNeed(Fact, frozen=True):
    flag: str  # as /proc/cpuinfo spells it
    example: str
    certain: bool  # False where a run-time check might guard it


class GpuCode(Fact, frozen=True):
    """The compilation units of one library that were built for the same targets."""

    targets: tuple[str, ...]  # sm_80, sm_90a, compute_80, gfx942, gfx90a:xnack-, ...
    units: int
    ptx_version: MajorMinor | None = None


class KernelFiles(Fact, frozen=True):
    """AMD's kernels that a library keeps in files of their own, for each target."""

    kind: Literal["tensile", "kpack"]
    folder: str
    targets: tuple[str, ...]


class LinkProblem(Fact, frozen=True):
    kind: LinkKind
    names: tuple[str, ...]  # the first few
    count: int
    provider: str | None = None  # the file that lacks the version


class Library(Fact, frozen=True, kw_only=True, omit_defaults=True):
    name: str  # an extension's path within site-packages, or a dependency's soname
    path: str
    is_root: bool = False  # loaded by Python code, rather than by another library
    needs: tuple[str, ...] = ()  # by name, without the system's own libraries
    needs_driver: bool = False
    instructions: tuple[InstructionNeed, ...] = ()
    gpu_code: tuple[GpuCode, ...] = ()
    hip_code: tuple[GpuCode, ...] = ()
    kernel_files: tuple[KernelFiles, ...] = ()
    link_problems: tuple[LinkProblem, ...] = ()
    unreadable: str | None = None
    defect: Defect | None = None  # the loader may get past any other reason why it is unreadable
    unscanned: bool = False  # it has no table of functions, so its instructions are unknown

    @property
    def title(self) -> str:
        """Gives its name without the suffixes that change with each build, so that --ignore can rely on it."""
        folder, slash, file = self.name.rpartition("/")
        stem = file.partition(".")[0]
        return stem if stem.startswith("lib") else folder + slash + stem
