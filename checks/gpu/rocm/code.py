"""The code objects in the binaries, by ROCm's rules for what runs where."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from doctor.facts import Facts, Finding, Fix, failed, passed, skipped, warned
from doctor.facts.architecture import AmdArchitecture
from doctor.facts.library import KernelFiles, Library
from doctor.facts.machine import Gpu

from .variables import OVERRIDE, Override, override_for, override_value, variable

SPIRV = "amdgcnspirv"  # the runtime compiles it for whichever GPU it finds
# Libraries keep extra kernels for some GPUs and choose at run time, so only a thin share is suspect.
THIN_SHARE = 1 / 3
THIN_DOUBT = "Whether the model needs the others shows only when it runs."


class Agent(NamedTuple):
    """A GPU as ROCm sees it. A feature that is None is not known, and suits any code."""

    name: str
    architecture: AmdArchitecture
    sramecc: bool | None = None
    xnack: bool | None = None
    override: Override | None = None

    def runs(self, target: str) -> bool:
        """Tells whether code for a target runs here. Code that names no feature runs with it on or off."""
        processor, *features = target.split(":")
        settings = {"sramecc": self.sramecc, "xnack": self.xnack}
        suits = all(settings.get(feature[:-1]) in (None, feature.endswith("+")) for feature in features)
        return suits and processor in (self.architecture.target, self.architecture.family, SPIRV)

    def is_named_by(self, file_target: str) -> bool:
        """Tells whether a file is for this GPU, alone or in a group such as gfx110X or gfx11."""
        own, stem = self.architecture, file_target.removesuffix("X")
        return file_target == own.family or stem in (own.target, own.target[:-1], own.generation)

    @property
    def label(self) -> str:
        return f"{self.name} ({'run as ' if self.override else ''}{self.architecture.target})"


def amd_code_findings(facts: Facts) -> Iterator[Finding]:
    agents = dict.fromkeys(agent for gpu in facts.plan.gpus if (agent := _agent(gpu, facts)))
    libraries = [library for library in facts.loaded_libraries if _will_launch(library, facts)]
    if not agents or not libraries:
        yield skipped("There is no GPU code to judge" if agents else "There is no GPU to judge the code for")
        return
    for agent in agents:
        results = [finding for library in libraries for finding in _judge(library, agent, facts)]
        problems = [finding for finding in results if finding.status != "pass"]
        evidence = (finding.summary for finding in results)
        yield from problems or [passed(f"Every library has code for {agent.label}", *evidence, subject=agent.name)]


def _agent(gpu: Gpu, facts: Facts) -> Agent | None:
    override = override_for(gpu, facts)
    architecture = override.architecture if override else gpu.architecture
    if not isinstance(architecture, AmdArchitecture):
        return None
    xnack = {"0": False, "1": True}.get(variable("HSA_XNACK", facts) or "")
    return Agent(gpu.name, architecture, gpu.sramecc, xnack, override if architecture != gpu.architecture else None)


def _will_launch(library: Library, facts: Facts) -> bool:
    """Tells whether a library's kernels run. torch links to all of ROCm, but needs hipBLASLt only for FP8."""
    plan, title = facts.plan, library.title
    if library.name not in plan.launched or not (library.hip_code or library.kernel_files):
        return False
    if title == "librccl":
        return plan.uses_nccl
    if title == "libhipblaslt":
        return plan.quantization is not None and "fp8" in plan.quantization.label
    return title == "librocblas" or not title.startswith(("libroc", "libhip", "libMIOpen"))


def _judge(library: Library, agent: Agent, facts: Facts) -> Iterator[Finding]:
    if library.hip_code:
        yield _bundles(library, agent, facts)
    yield from (_files(library, files, agent, facts) for files in library.kernel_files)


def _bundles(library: Library, agent: Agent, facts: Facts) -> Finding:
    title, total = library.title, sum(code.units for code in library.hip_code)
    targets = sorted({target for code in library.hip_code for target in code.targets})
    evidence = (f"It is built for {', '.join(targets)}.", library.path)
    runnable = [code for code in library.hip_code if any(map(agent.runs, code.targets))]
    units, fix = sum(code.units for code in runnable), _fix(agent, targets)
    if not runnable:
        finding = failed(f"{title} holds no code for {agent.label}", *evidence, fix=fix, subject=title)
        return _with_doubts(finding, agent, targets, facts)
    if agent.xnack is None and all("xnack+" in target for target in targets if agent.runs(target)):
        summary = f"{title} has code for {agent.label} only with XNACK, which is off by default"
        return warned(summary, *evidence, fix=Fix("Set HSA_XNACK=1, or use a build without it."), subject=title)
    coverage = f"some kernels ({units} of {total} units)" if units < total else "all kernels"
    summary = f"{title} has {coverage} for {agent.architecture.target}"
    # The units with the most targets are the general kernels.
    is_general = max(library.hip_code, key=lambda code: len(code.targets)) in runnable
    if units < THIN_SHARE * total and not is_general:
        return warned(summary, THIN_DOUBT, *evidence, fix=fix, subject=title)
    return passed(summary)


def _files(library: Library, files: KernelFiles, agent: Agent, facts: Facts) -> Finding:
    title, kind = library.title, "Tensile files" if files.kind == "tensile" else "kernel packs"
    if not files.folder:
        return skipped(f"{title} keeps its kernels in packs that were not found", library.path, subject=title)
    if any(map(agent.is_named_by, files.targets)):
        return passed(f"{title} has {kind} for {agent.architecture.target}")
    summary = f"{title} has no {kind} for {agent.label}"
    evidence = f"{files.folder} has them for {', '.join(files.targets) or 'no target'}."
    finding = failed(summary, evidence, fix=_fix(agent, files.targets), subject=title)
    if files.kind == "kpack":
        return finding.in_doubt("ROCm can be told of other packs, such as by ROCM_KPACK_PATH.")
    if title == "libhipblaslt":
        return finding.in_doubt("The engine may have kernels of its own for FP8.")
    return _with_doubts(finding, agent, files.targets, facts)


def _with_doubts(finding: Finding, agent: Agent, targets: Iterable[str], facts: Facts) -> Finding:
    runtimes = (library.path for library in facts.loaded_libraries if library.title == "libamdhip64")
    is_distributions = any(path.startswith(("/usr/lib", "/lib")) and "-packages/" not in path for path in runtimes)
    if is_distributions and _sibling(agent, targets):
        return finding.in_doubt("A distribution's own ROCm may be patched to run a related GPU's code.")
    gpus = facts.plan.gpus
    is_built_in = all(gpu.unified for gpu in gpus if gpu.name == agent.name)
    if is_built_in and not facts.plan.uses_torch and not all(gpu.unified for gpu in gpus):
        return finding.in_doubt("That GPU is built into the CPU. If the engine uses it, hide it: HIP_VISIBLE_DEVICES.")
    return finding


def _sibling(agent: Agent, targets: Iterable[str]) -> str | None:
    """Finds another processor of a Radeon's family, whose code usually runs on it."""
    own = agent.architecture
    others = (AmdArchitecture(target.partition(":")[0]) for target in targets if "generic" not in target)
    siblings = (other.target for other in others if other.family == own.family and other != own)
    return None if own.generation == "gfx9" else next(siblings, None)


def _fix(agent: Agent, targets: Iterable[str]) -> Fix:
    target = agent.architecture.target
    if agent.override:
        return Fix(f"{agent.override} asks for {target}. Leave it out, or name a target that the build has.")
    build = f"Install a build that includes {target}, or rebuild with it in PYTORCH_ROCM_ARCH or GPU_TARGETS."
    if sibling := _sibling(agent, targets):
        return Fix(f"{build} Or try {sibling}'s code, with {OVERRIDE}={override_value(sibling)}.")
    return Fix(build)
