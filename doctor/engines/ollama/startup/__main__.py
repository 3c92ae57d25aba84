"""The child that answers for Ollama."""

import multiprocessing
import subprocess
import sys
from pathlib import Path

from doctor.engines.common.ggml_startup.copies import from_job
from doctor.engines.common.ggml_startup.course import Answer, answer_of, unknown
from doctor.engines.engine import NotLoaded
from doctor.engines.ollama.staging import StagedRecipe
from doctor.engines.ollama.startup.program import OllamaServer
from kernels_probe.channel import Job, emit, serve
from kernels_probe.simulation.journal import CannotTell


def run(job: Job) -> None:
    if sys.platform != "linux":
        emit("answer", **unknown("The dry run can keep an engine off the network only on Linux."))
        return
    # Only a process with one thread can enter a namespace, and the server's client must be inside it.
    process = multiprocessing.get_context("fork").Process(target=lambda: emit("answer", **_answer(job)))
    process.start()
    process.join()


def _answer(job: Job) -> Answer:
    from doctor.engines.ollama.startup.isolation import isolate

    if not job["copies"]:
        return unknown("The dry run takes one GGUF model, with at most one projector.")
    staged, scratch = from_job(job["copies"], StagedRecipe), Path(job["scratch"])
    try:
        isolate(scratch)
        return answer_of(OllamaServer(job, staged), staged.copies, scratch)
    except CannotTell as limit:
        return unknown(str(limit))
    except NotLoaded as trouble:
        return unknown(f"{trouble}.")
    except TimeoutError:
        return unknown(f"Ollama gave no answer in {job['patience']:g} s.")
    except (subprocess.SubprocessError, OSError) as error:
        return unknown(f"Ollama could not be started apart from the network and the GPUs: {error}")


if __name__ == "__main__":
    serve(run)
