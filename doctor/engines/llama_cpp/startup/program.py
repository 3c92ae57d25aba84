"""Starts llama-server apart from the network and the GPUs, and reads how it ended."""

import contextlib
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from doctor.engines.common.ggml_startup.complaints import OF_THE_LIBRARY, Complaint, Wording, first_complaint
from doctor.engines.common.ggml_startup.copies import Copies
from doctor.engines.common.ggml_startup.course import Ending
from doctor.engines.common.ggml_startup.server import VARIABLES, Server
from doctor.engines.llama_cpp.startup.arguments import LEFT_OUT_VARIABLES, Arguments
from doctor.engines.llama_cpp.startup.first_request import first_request
from doctor.facts import GIB
from doctor.models.ggml_types import TENSOR_TYPES, TensorTypes
from kernels_probe.channel import Job

ADDRESS_SPACE_BYTES = 32 * GIB
OF_THE_ARGUMENTS = (
    Wording(r"^(error while handling (?:argument|environment).*|error: .*|.*chat template .* not .*)", "arguments"),
)
OF_THE_SERVER = (
    *OF_THE_ARGUMENTS,
    *OF_THE_LIBRARY,
    Wording(r"(chat template parsing error: .*(?:\n(?![\d.]+ [A-Z] |srv ).*)*)", "server"),
    Wording(r"(draft model .* is not compatible .*|.*vocabs are not compatible.*)", "server"),
    Wording(r"(failed to parse (?:web)?ui config: .*|tools setup failed: .*)", "server"),
)
DRAFT_BEGINS = "loading draft model"
REACHED_THE_WEIGHTS = re.compile(r"error loading model: mmap failed")


class LlamaServer:
    name = "llama-server"
    types: TensorTypes = TENSOR_TYPES

    def __init__(self, job: Job) -> None:
        self._job, self._scratch = job, Path(job["scratch"])
        self._arguments = Arguments(job["arguments"])
        self._manual = self._output(["--help"])

    def read_arguments(self) -> Complaint | None:
        """Has it read every argument, also those that a load leaves out. It ends when it comes to --version."""
        return first_complaint(self._output([*self._arguments.to_read(), "--version"]), OF_THE_ARGUMENTS)

    def read_headers(self, copies: Copies) -> Ending:
        """Makes the files longer than its address space, so it fails to map them once it has checked their tensors."""
        for part in copies.model:
            os.truncate(part, max(part.stat().st_size, 2 * ADDRESS_SPACE_BYTES))
        with self._started(replace(copies, draft=(), projector=None), ADDRESS_SPACE_BYTES) as (server, _):
            return Ending(got_through=True) if REACHED_THE_WEIGHTS.search(server.log) else _ending(server)

    def serve(self, copies: Copies) -> Ending:
        with self._started(copies) as (server, is_ready):
            if not is_ready:
                return _ending(server)
            ending = first_request(server)
        return replace(ending, gaps=(*ending.gaps, *self._arguments.gaps(copies)))

    @contextlib.contextmanager
    def _started(self, copies: Copies, address_space: int | None = None) -> Iterator[tuple[Server, bool]]:
        folder = os.open(tempfile.mkdtemp(dir=self._scratch), os.O_RDONLY)
        socket = f"/proc/self/fd/{folder}/server.sock"  # the folder's own path may be too long for a socket's
        command = [self._job["executable"], *self._arguments.to_load(copies, self._manual), "--host", socket]
        with Server(socket, self._job) as server:
            server.callback(os.close, folder)
            yield server, server.start(command, lambda: self._confine(address_space), "/health", [folder])

    def _output(self, arguments: list[str]) -> str:
        done = subprocess.run(
            [self._job["executable"], *arguments],
            cwd=self._job["folder"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=self._job["patience"],
            preexec_fn=self._confine,
        )
        return done.stdout.decode(errors="replace")

    def _confine(self, address_space: int | None = None) -> None:
        import resource

        from kernels_probe.simulation.isolation import isolate

        isolate(self._scratch)
        for name in filter(LEFT_OUT_VARIABLES.fullmatch, list(os.environ)):
            del os.environ[name]
        os.environ.update(VARIABLES, LLAMA_CACHE=str(self._scratch / "llama-cache"))
        if address_space:
            resource.setrlimit(resource.RLIMIT_AS, (address_space, address_space))


def _ending(server: Server) -> Ending:
    log = server.log
    complaint = first_complaint(log, OF_THE_SERVER)
    of_the_model, begins, of_the_draft = log.partition(DRAFT_BEGINS)
    is_later = complaint and begins and not first_complaint(of_the_model, OF_THE_SERVER)
    if complaint and is_later and "failed to load draft model" in of_the_draft:
        words, rests_on = f"failed to load draft model: {complaint.words}", complaint.rests_on and "draft"
        complaint = Complaint(words, complaint.stage, rests_on)
    return Ending(complaint=complaint, last_words=server.last_words)
