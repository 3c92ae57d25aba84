"""The child that answers for llama.cpp."""

import subprocess
import sys
from pathlib import Path

from doctor.engines.common.ggml_startup.copies import Copies, from_job
from doctor.engines.common.ggml_startup.course import Answer, answer_of, refused, unknown
from doctor.engines.llama_cpp.startup.program import LlamaServer
from kernels_probe.channel import Job, emit, serve, step


def run(job: Job) -> None:
    emit("answer", **_answer(job))


def _answer(job: Job) -> Answer:
    if sys.platform != "linux":
        return unknown("The dry run can keep an engine off the network only on Linux.")
    if not job["copies"]:
        return unknown("The model is not a GGUF file.")
    try:
        step("reading the arguments")
        program = LlamaServer(job)
        if (complaint := program.read_arguments()) and not complaint.is_about_the_machine:
            return refused(complaint)
        return answer_of(program, from_job(job["copies"], Copies), Path(job["scratch"]))
    except (subprocess.TimeoutExpired, TimeoutError):
        return unknown(f"llama-server gave no answer in {job['patience']:g} s.")
    except (subprocess.SubprocessError, OSError) as error:
        return unknown(f"llama-server could not be started apart from the network and the GPUs: {error}")


if __name__ == "__main__":
    serve(run)
