"""Starts `ollama serve` in an isolated process, has it load the copies, and reads how that ended."""

import os
import re
import tempfile
from pathlib import Path
from typing import Any

from doctor.engines.common.ggml_startup.complaints import OF_THE_LIBRARY, Complaint, Wording, first_complaint
from doctor.engines.common.ggml_startup.copies import WHOLE_BYTES, Copies
from doctor.engines.common.ggml_startup.course import Ending, unanswered
from doctor.engines.common.ggml_startup.server import VARIABLES, CallFailed, Server
from doctor.engines.engine import PrivateServer
from doctor.engines.ollama.loading import completes, put_in_store
from doctor.engines.ollama.models import TYPES
from doctor.engines.ollama.options import PRIVATE_STORE
from doctor.engines.ollama.staging import StagedRecipe
from doctor.models.ggml_types import TensorTypes
from kernels_probe.channel import Job

HOST, PORT = "127.0.0.1", 11434  # in a namespace of its own
SHORT_CONTEXT = 512
LARGEST_FILE_BYTES = 256 << 20  # `create` may set out to rewrite the weights
LEFT_OUT_VARIABLES = re.compile(r"OLLAMA_(DEBUG\w*|LOAD_TIMEOUT|AUTH|EXPERIMENT)|(?i:\w+_proxy)")
OWN_VARIABLES = {
    "OLLAMA_HOST": f"{HOST}:{PORT}",
    "OLLAMA_DEBUG": "1",  # at which it says why it changes runners
    "OLLAMA_NO_CLOUD": "1",
    "OLLAMA_KEEP_ALIVE": "-1",
    "OLLAMA_LLM_LIBRARY": "cpu",
    "OLLAMA_VULKAN": "0",
    "GOMAXPROCS": "4",  # each thread's stack counts against the limit on memory
    "GIN_MODE": "release",
}
TEMPLATE_FAULT = Wording(r"(template: :\d+:.*|unknown renderer .*)", "request")
OF_THE_SERVER = (
    *OF_THE_LIBRARY,
    TEMPLATE_FAULT,
    Wording(r"^panic: (bad origin.*)", "arguments"),
    Wording(r'failed to initialize model: (loras .*?)"?$', "model"),
    Wording(r'failed to initialize model: (.*?)"?$', "model", "model"),
    # Its own runner builds a graph of whichever tensors it found, before it reads a value.
    Wording(r"http: panic serving \S+ (runtime error: .*?)(?:\\n|$)", "weights", "model"),
)
CHANGE_OF_RUNNER = re.compile(r'switching to compatibility mode.* error="(.*)"')
# With llama.cpp's runner, it compares the size with the free RAM before the tensors are looked at.
REACHED_THE_WEIGHTS = re.compile(r"unable to allocate CPU\w* buffer|memory layout cannot be allocated|Operation:fit")


class OllamaServer:
    name = "Ollama"
    types: TensorTypes = TYPES

    def __init__(self, job: Job, staged: StagedRecipe) -> None:
        self._job, self._staged, self._scratch = job, staged, Path(job["scratch"])

    def read_headers(self, copies: Copies) -> Ending:
        """Lets it allocate less than the weights, and has it read them rather than map them."""
        with Server((HOST, PORT), self._job) as server:
            ending = self._load(server, copies, WHOLE_BYTES)
            complaint = ending.complaint
            lacked_memory = complaint.is_about_the_machine if complaint else "memory" in ending.last_words
            return Ending(got_through=True) if lacked_memory and REACHED_THE_WEIGHTS.search(server.log) else ending

    def serve(self, copies: Copies) -> Ending:
        with Server((HOST, PORT), self._job) as server:
            return self._load(server, copies)

    def _load(self, server: Server, copies: Copies, memory_bytes: int | None = None) -> Ending:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        command = [self._job["executable"], "serve"]
        if not server.start(command, lambda: self._prepare(folder, memory_bytes), "/api/version"):
            return Ending(complaint=first_complaint(server.log, OF_THE_SERVER), last_words=server.last_words)
        private = PrivateServer(folder=folder, call=server.call, fetch=server.call)
        options = {"num_ctx": SHORT_CONTEXT, "num_gpu": 0, "num_thread": 1, "use_mmap": not memory_bytes}
        try:
            name = put_in_store(private, self._staged.recipe(copies, folder / "copies"))
            request = {"model": name, "stream": False, "options": options | {"num_predict": 1}}
            writes = completes(private, name)
            # With no prompt, it only loads.
            server.call(*(("/api/generate", request) if writes else ("/api/embed", request | {"input": []})))
        except CallFailed as error:
            return Ending(complaint=_complaint(f"{server.log}\n{error}"), last_words=" ".join(str(error).split()))
        return _first_request(server, request, writes)

    def _prepare(self, folder: Path, memory_bytes: int | None) -> None:
        import resource

        os.environ.update(self._job["server_variables"])
        for name in filter(LEFT_OUT_VARIABLES.fullmatch, list(os.environ)):
            del os.environ[name]
        os.environ.update(VARIABLES | OWN_VARIABLES)
        os.environ.update(HOME=str(folder), TMPDIR=str(folder), OLLAMA_MODELS=str(folder / PRIVATE_STORE))
        resource.setrlimit(resource.RLIMIT_FSIZE, (LARGEST_FILE_BYTES, LARGEST_FILE_BYTES))
        if memory_bytes:
            resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))


def _complaint(log: str) -> Complaint | None:
    complaint, change = first_complaint(log, OF_THE_SERVER), CHANGE_OF_RUNNER.search(log)
    if complaint and change and "unknown model architecture" in complaint.words:
        return complaint._replace(words=f"{change[1]}, and in compatibility mode: {complaint.words}")
    return complaint


def _first_request(server: Server, request: dict[str, Any], writes: bool) -> Ending:
    """Has the template rendered apart, so that one token is all that is computed."""
    chat = {"messages": [{"role": "user", "content": "Hi"}], "_debug_render_only": True}
    try:
        if writes:
            server.call("/api/chat", request | chat)
            server.call("/api/generate", request | {"prompt": "Hi", "raw": True})
        else:
            server.call("/api/embed", request | {"input": "Hi"})
    except CallFailed as error:
        if complaint := first_complaint(str(error), [TEMPLATE_FAULT]):
            return Ending(complaint=complaint)
        return Ending(got_through=True, stage="server", gaps=(unanswered(str(error)),))
    return Ending(got_through=True, stage="request")
