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
UNSHADOW = "Take other CUDA folders off LD_LIBRARY_PATH, or reinstall torch with the NVIDIA packages that it pins."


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
    findings = [finding for library in loaded for finding in _judge(library, facts, is_loaded=True)]
    findings += [finding for library in facts.doubtful_libraries for finding in _judge(library, facts, is_loaded=False)]
    yield from findings or [passed(f"{counted(len(loaded), 'library finds', 'libraries find')} all that they need")]


def _judge(library: Library, facts: Facts, is_loaded: bool) -> Iterator[Finding]:
    title, say, condition = library.title, failed if is_loaded else warned, "" if is_loaded else ", if it is used"
    if library.unreadable and (library.defect or is_loaded):
        summary = f"Could not read {title}: {library.unreadable}{condition}"
        fix = Fix("Reinstall the package that it belongs to.")
        yield (say if library.defect else warned)(summary, library.path, fix=fix, subject=title)
    if library.needs_driver and not facts.machine.nvidia.has_libcuda:
        summary = f"{title} needs the NVIDIA driver's libraries, and there are none{condition}"
        yield say(summary, library.path, fix=Fix("Give the process a GPU, or install a CPU build."), subject=title)
    for problem in library.link_problems:
        meaning, advice = _meaning(problem, facts)
        yield say(f"{title} {meaning}{condition}", _missing(problem), library.path, fix=Fix(advice), subject=title)


def _missing(problem: LinkProblem) -> str:
    headings = {"library": "Not found", "version": f"Missing from {problem.provider}", "symbol": "Undefined"}
    more = f" and {problem.count - len(problem.names)} more" if problem.count > len(problem.names) else ""
    return f"{headings[problem.kind]}: {', '.join(problem.names)}{more}"


def _meaning(problem: LinkProblem, facts: Facts) -> tuple[str, str]:
    first, torch = problem.names[0], facts.stack.torch
    this_torch = f"torch {torch.version}" if torch else "this torch"
    matching = f"Install the build that was made for {this_torch}, or rebuild it here."
    if problem.kind == "version":
        return _missing_version(first)
    if problem.kind == "library":
        return _missing_library(first, this_torch, matching)
    if symbol := next(filter(TORCH_SYMBOL.match, problem.names), None):
        abi = ", with the old C++ string ABI" if OLD_STRING_ABI.search(symbol) and "cxx11" not in symbol else ""
        return f"was built for another torch{abi}", matching
    if re.match(r"_*(nccl|cuda|cublas|cudnn|cupti|nvJitLink)", first):
        return "was built for newer CUDA libraries than the ones that it finds", UNSHADOW
    return "uses symbols that none of its libraries define", matching


def _missing_version(version: str) -> tuple[str, str]:
    if version.startswith("GLIBC_"):
        return f"needs a newer glibc ({version})", "Use a newer base image, or a build for an older system."
    if version.startswith(("GLIBCXX", "CXXABI")):
        return f"needs a newer libstdc++ ({version})", "Update libstdc++ (in conda, libstdcxx-ng), or rebuild it here."
    return f"needs {version}, which the library that it finds does not have", UNSHADOW


def _missing_library(name: str, this_torch: str, matching: str) -> tuple[str, str]:
    if name.startswith(("libtorch", "libc10")):
        return f"needs {name}, which {this_torch} does not have", matching
    for toolkit, libraries in (("CUDA", CUDA_LIBRARY), ("ROCm", ROCM_LIBRARY)):
        if libraries.match(name):
            return f"needs {name}: it was built for another {toolkit}, or that library is not installed", matching
    return f"needs {name}, which the loader cannot find", "Install it, or add its folder to LD_LIBRARY_PATH."
