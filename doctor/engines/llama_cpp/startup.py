"""llama.cpp's dry run: the installed binary reads the arguments and a header, and is stopped before the weights.

It maps the whole file once it has checked the metadata, the vocabulary and the list of tensors. The copy that it is
given is longer than the address space that it may have, so that step fails, and the failure means "it got through".
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from doctor.engines.llama_cpp.options import LlamaCommandLine
from doctor.facts import GIB
from kernels_probe.channel import Job, emit, serve, step

Answer = dict[str, Any]

ADDRESS_SPACE_BYTES = 32 * GIB
# To read these is already to look for a GPU, to reach the network or to write a file.
NEVER_PASSED = re.compile(
    r"-(mu|dr|hf\w*|mmu|dev\w*|ot\w*)|--(model-url|docker-repo|(spec-draft-)?hf.*|mmproj-url|(spec-draft-)?device.*"
    r"|.*override-tensor.*|rpc|log-(file|disable|colors))"
)
# These are read, but left out of the load: they name the model or the address, place layers, or avoid the mapping.
ONLY_READ = re.compile(
    r"-(m|ts|sm|mg|n?dio|lm)|--(model|host|port|tensor-split|split-mode|main-gpu|(no-)?(mmap|direct-io)|mlock|load-mode|numa)"
)
LEFT_OUT_VARIABLES = re.compile(
    r"LLAMA_LOG_\w+|LLAMA_ARG_(MODEL(_URL)?|DOCKER_REPO|\w*HF\w+|MMPROJ_URL|HOST|PORT|DEVICE|OVERRIDE_TENSOR|TENSOR_SPLIT"
    r"|SPLIT_MODE|MAIN_GPU|RPC|LOG_\w+|(NO_)?MMAP|DIO|MLOCK|LOAD_MODE|NUMA)"
)
BAD_ARGUMENT = re.compile(r"^(error while handling (argument|environment).*|error: .*|.*chat template .* not .*)", re.M)
BAD_MODEL = re.compile(r"(gguf_init\w*: (?!failed to read magic).*)|error loading model: (.*)")
STAGE_BY_WORD = {"vocabulary": "tokenizer", "tensor": "weights"}  # in its complaint about a model
GOT_THROUGH = re.compile(r"mmap failed")
NOT_ITS_FAULT = re.compile(r"download|curl|offline|Permission denied|alloc|backend|\bdevices?\b|CUDA|symbol", re.I)
REACH = (
    "llama.cpp was stopped after the list of tensors, so it made no context and loaded no draft, adapter or projector."
)


def run(job: Job) -> None:
    step("reading the arguments and the header")
    emit("answer", **_answer(job))


def _answer(job: Job) -> Answer:
    if sys.platform != "linux":
        return _unknown("The dry run can keep an engine off the network only on Linux.")
    if not job["gguf_files"]:
        return _unknown("The model is not a GGUF file.")
    try:
        return read_log(_log_of_start(job))
    except subprocess.TimeoutExpired:
        return _unknown(f"llama-server gave no answer in {job['patience']:g} s.")
    except (subprocess.SubprocessError, OSError) as error:
        return _unknown(f"llama-server could not be started apart from the network and the GPUs: {error}")


def _log_of_start(job: Job) -> str:
    for name in filter(LEFT_OUT_VARIABLES.fullmatch, list(os.environ)):
        del os.environ[name]
    uses = [use for use in LlamaCommandLine().uses(job["arguments"]) if not NEVER_PASSED.fullmatch(use.flag)]
    # It reads its arguments in order, and ends when it comes to this last one.
    reading = _output([*(word for use in uses for word in use.words), "--version"], job)
    if BAD_ARGUMENT.search(reading):
        return reading
    for copy in job["gguf_files"]:
        os.truncate(copy, max(os.path.getsize(copy), 2 * ADDRESS_SPACE_BYTES))
    # One that an earlier run left would stop this one.
    socket = os.path.join(tempfile.mkdtemp(dir=job["scratch"]), "a.sock")
    kept = [word for use in uses if not ONLY_READ.fullmatch(use.flag) for word in use.words]
    return _output([*kept, "-m", job["gguf_files"][0], "--host", socket], job)


def _output(arguments: list[str], job: Job) -> str:
    done = subprocess.run(
        [job["executable"], *arguments],
        cwd=job["folder"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=job["patience"],
        preexec_fn=lambda: _confine(Path(job["scratch"])),
    )
    return done.stdout.decode(errors="replace")


def _confine(scratch: Path) -> None:
    import resource

    from kernels_probe.simulation.isolation import isolate

    isolate(scratch)
    os.environ["LLAMA_CACHE"] = str(scratch / "llama-cache")
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE_BYTES, ADDRESS_SPACE_BYTES))


def read_log(log: str) -> Answer:
    """Reads the outcome from the first complaint. One not plainly about the arguments or the file cannot tell."""
    stage, words = "arguments", ""
    if found := BAD_MODEL.search(log):
        words = found[1] or found[2]
        stage = next((stage for word, stage in STAGE_BY_WORD.items() if word in words), "configuration")
    elif found := BAD_ARGUMENT.search(log):
        words = found[0]
    if GOT_THROUGH.search(words):
        return {"outcome": "starts", "stage": "weights", "gaps": [REACH]}
    if not words or NOT_ITS_FAULT.search(words):
        last = words or "".join(log.strip().splitlines()[-1:])
        return _unknown(f"llama-server stopped in a way that the dry run may have caused ({last[:200]}).")
    return {"outcome": "refused", "stage": stage, "error": {"type": "", "message": words}}


def _unknown(reason: str) -> Answer:
    return {"outcome": "unknown", "reason": reason}


if __name__ == "__main__":
    serve(run)
