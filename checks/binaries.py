"""Will the compiled extensions load?"""

import re
from collections.abc import Iterator

from doctor.facts import Facts, Finding, Fix, failed, passed, skipped, warned
from doctor.facts.base import counted
from doctor.facts.library import Library, LinkProblem
from doctor.plugin import check

TORCH_SYMBOL = re.compile(r"_Z\w*?(3c10|2at|5torch|6caffe2)|aoti_torch|torch_")
OLD_STRING_ABI = re.compile(r"Ss(?![a-z])")
CUDA_LIBRARY = re.compile(r"lib(cu[A-Za-z]+|nccl|nv[A-Za-z]+)\.so\.(\d+)")
ROCM_LIBRARY = re.compile(r"lib(amdhip64|hip[a-z]+|roc[a-z]+|rccl|MIOpen|hsa-runtime64)\.so")


@check("binary.links", explained_by=["gpu.driver", "gpu.visible", "engine.packages", "bitsandbytes.build"])
def check_extensions_will_load(facts: Facts) -> Iterator[Finding]:
    """Will the extensions load?

    Resolves each library's needs as the loader would, then its symbols and its GLIBC, GLIBCXX and CXXABI versions.
    A broken library that this deploy would not load is left out, or is a warning if nobody can tell.
    """
    loaded = facts.loaded_libraries
    if not loaded:
        yield skipped(
            "There is no compiled library to read" if facts.machine.os == "linux" else "Only Linux libraries are read"
        )
        return
    findings = [finding for library in loaded for finding in _judge(library, facts)]
    findings += [
        warned(f"{finding.summary}, if it is used", *finding.evidence, fix=finding.fix, subject=finding.subject)
        for library in facts.doubtful_libraries
        for finding in _judge(library, facts)
        if finding.status == "fail"
    ]
    yield from findings or [passed(f"{counted(len(loaded), 'library finds', 'libraries find')} all that they need")]


def _judge(library: Library, facts: Facts) -> Iterator[Finding]:
    if library.unreadable:
        summary = f"Could not read {library.title}: {library.unreadable}"
        fix = Fix("Reinstall the package that it belongs to.")
        yield (failed if library.defect else warned)(summary, library.path, fix=fix, subject=library.title)
    if library.needs_driver and not facts.machine.nvidia.has_libcuda:
        summary = f"{library.title} needs the NVIDIA driver's libraries, and there are none"
        yield failed(
            summary, library.path, fix=Fix("Give the process a GPU, or install a CPU build."), subject=library.title
        )
    for problem in library.link_problems:
        meaning, remedy = _meaning(problem, facts)
        more = f" and {problem.count - len(problem.names)} more" if problem.count > len(problem.names) else ""
        what = {"library": "Not found", "version": f"Missing from {problem.provider}", "symbol": "Undefined"}[
            problem.kind
        ]
        evidence = f"{what}: {', '.join(problem.names)}{more}"
        yield failed(f"{library.title} {meaning}", evidence, library.path, fix=Fix(remedy), subject=library.title)


def _meaning(problem: LinkProblem, facts: Facts) -> tuple[str, str]:
    first, torch = problem.names[0], facts.stack.torch
    this_torch = f"torch {torch.version}" if torch else "this torch"
    matching = f"Install the build that was made for {this_torch}, or rebuild it here."
    shadowed = "Take other CUDA folders off LD_LIBRARY_PATH, or reinstall torch with the NVIDIA packages that it pins."
    if problem.kind == "version" and first.startswith("GLIBC_"):
        return f"needs a newer glibc ({first})", "Use a newer base image, or a build for an older system."
    if problem.kind == "version" and first.startswith(("GLIBCXX", "CXXABI")):
        return f"needs a newer libstdc++ ({first})", "Update libstdc++ (in conda, libstdcxx-ng), or rebuild it here."
    if problem.kind == "version":
        return f"needs {first}, which the library that it finds does not have", shadowed
    if problem.kind == "library" and first.startswith(("libtorch", "libc10")):
        return f"needs {first}, which {this_torch} does not have", matching
    if problem.kind == "library" and CUDA_LIBRARY.match(first):
        return f"needs {first}: it was built for another CUDA, or that library is not installed", matching
    if problem.kind == "library" and ROCM_LIBRARY.match(first):
        return f"needs {first}: it was built for another ROCm, or that library is not installed", matching
    if problem.kind == "library":
        return f"needs {first}, which the loader cannot find", "Install it, or add its folder to LD_LIBRARY_PATH."
    if symbol := next(filter(TORCH_SYMBOL.match, problem.names), None):
        abi = ", with the old C++ string ABI" if OLD_STRING_ABI.search(symbol) and "cxx11" not in symbol else ""
        return f"was built for another torch{abi}", matching
    if re.match(r"_*(nccl|cuda|cublas|cudnn|cupti|nvJitLink)", first):
        return "was built for newer CUDA libraries than the ones that it finds", shadowed
    return "uses symbols that none of its libraries define", matching
