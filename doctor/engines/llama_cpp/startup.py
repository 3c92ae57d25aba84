"""llama.cpp's dry run: the installed binary reads the arguments and a header, and is stopped before the weights.

It maps the whole file once it has checked the metadata, the vocabulary and the list of tensors. The copy that it is
given is longer than the address space that it may have, so that step fails, and the failure means "it got through".
"""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from doctor.engines.llama_cpp.options import LlamaCommandLine
from doctor.facts import GIB
from kernels_probe.channel import Job, emit, serve, step

Answer = dict[str, Any]

ADDRESS_SPACE_BYTES = 32 * GIB
# Flags that name the model or the address, reach a GPU or the network, write a file, or avoid the mapping.
LEFT_OUT = re.compile(
    r"-(m|mu|dr|hf\w*|mmu|dev\w*|ot\w*|ts|sm|mg|n?dio|lm)|--(model(-url)?|docker-repo|(spec-draft-)?hf.*|mmproj-url|host"
    r"|port|(spec-draft-)?device.*|.*override-tensor.*|tensor-split|split-mode|main-gpu|rpc|log-(file|disable|colors)"
    r"|(no-)?(mmap|direct-io)|mlock|load-mode|numa)"
)
LEFT_OUT_VARIABLES = re.compile(
    r"LLAMA_LOG_\w+|LLAMA_ARG_(MODEL(_URL)?|DOCKER_REPO|HF\w+|MMPROJ_URL|HOST|PORT|DEVICE|OVERRIDE_TENSOR|TENSOR_SPLIT"
    r"|SPLIT_MODE|MAIN_GPU|RPC|LOG_\w+|(NO_)?MMAP|DIO|MLOCK|LOAD_MODE|NUMA)"
)
BAD_ARGUMENT = re.compile(r"^(error while handling (argument|environment).*|error: .*|.*chat template .* not .*)", re.M)
BAD_MODEL = re.compile(r"(gguf_init\w*: (?!failed to read magic).*)|error loading model: (.*)")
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
        return read_log(_start(job))
    except subprocess.TimeoutExpired:
        return _unknown(f"llama-server gave no answer in {job['patience']:g} s.")
    except (subprocess.SubprocessError, OSError) as error:
        return _unknown(f"llama-server could not be started apart from the network and the GPUs: {error}")


def _start(job: Job) -> str:
    for copy in job["gguf_files"]:
        os.truncate(copy, max(os.path.getsize(copy), 2 * ADDRESS_SPACE_BYTES))
    for name in filter(LEFT_OUT_VARIABLES.fullmatch, list(os.environ)):
        del os.environ[name]
    # A socket's path must be short, and one that an earlier run left would stop this one.
    socket = os.path.join(tempfile.mkdtemp(dir=job["scratch"]), "a.sock")
    command = [job["executable"], *_kept(job["arguments"]), "-m", job["gguf_files"][0], "--host", socket]
    done = subprocess.run(
        command,
        cwd=job["folder"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=job["patience"],
        preexec_fn=lambda: _confine(Path(job["scratch"])),
    )
    return done.stdout.decode(errors="replace")


def _kept(arguments: list[str]) -> Iterator[str]:
    for use in LlamaCommandLine().uses(arguments):
        if not LEFT_OUT.fullmatch(use.flag):
            yield from use.words


def _confine(scratch: Path) -> None:
    import resource

    from kernels_probe.pretence.isolation import isolate

    isolate(scratch)
    os.environ["LLAMA_CACHE"] = str(scratch / "llama-cache")
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE_BYTES, ADDRESS_SPACE_BYTES))


def read_log(log: str) -> Answer:
    """The first complaint decides. Whatever is not plainly about the arguments or the file cannot tell."""
    stage, words = "arguments", ""
    if found := BAD_MODEL.search(log):
        words = found[1] or found[2]
        stage = "tokenizer" if "vocabulary" in words else "weights" if "tensor" in words else "configuration"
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
