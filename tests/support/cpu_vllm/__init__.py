"""A real `vllm serve` on the CPU, through the platform in `site`. vLLM calls outside hosts, so it only gets loopback."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.support.deploys import LLMDOCTOR
from tests.support.ollama import APART

VLLM = Path(os.environ.get("ENGINES", Path(__file__).parents[3] / ".engines")).absolute() / "vllm-0.36.0/bin/vllm"
VARIABLES = {
    "PYTHONPATH": str(Path(__file__).with_name("site")),
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",  # otherwise vLLM gives up on a Triton that finds no driver
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
# The doctor sees a build for CUDA, and is right that it would not start here without the platform.
ON_THE_CPU = ("--device", "cpu", "--ignore", "engine.flags", "--ignore", "binary.links")
URL = "http://127.0.0.1:8000"
SECONDS = 600

Outcome = tuple[int, dict[str, Any]]  # the exit status and the JSON report


@dataclass(frozen=True)
class Server:
    pid: int
    log: Path
    url: str = URL

    @property
    def enter(self) -> list[str]:
        """Goes before a command that is to reach the server."""
        return ["nsenter", f"--target={self.pid}", "--preserve-credentials", "--user", "--net"]

    def check(self, *options: object, env: Mapping[str, str] | None = None) -> Outcome:
        return _check(self.enter, ["--url", self.url, *options], env or {})


@contextlib.contextmanager
def serving(*arguments: object, env: Mapping[str, str] | None = None) -> Iterator[Server]:
    """Runs `vllm serve` with these arguments until the block ends. The model must be on disk already."""
    command = [*APART, VLLM, "serve", *map(str, arguments)]
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        variables = {**os.environ, **VARIABLES, "TMPDIR": folder, **(env or {})}
        process = subprocess.Popen(command, env=variables, stdout=log, stderr=log, start_new_session=True)
        try:
            server = Server(process.pid, Path(log.name))
            _wait_until_up(process, server.log)
            yield server
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def warm_up(*arguments: object, options: Sequence[object] = (), env: Mapping[str, str] | None = None) -> Outcome:
    """Runs `llmdoctor check OPTIONS -- vllm serve ARGUMENTS`."""
    return _check(APART, [*ON_THE_CPU, *options, "--", VLLM, "serve", *arguments], {**VARIABLES, **(env or {})})


def _wait_until_up(process: subprocess.Popen[bytes], log: Path) -> None:
    deadline = time.monotonic() + SECONDS
    while "Application startup complete" not in (text := log.read_text(errors="replace")):
        assert process.poll() is None and time.monotonic() < deadline, f"vLLM did not start:\n{text[-8000:]}"
        time.sleep(0.2)


def _check(network: Sequence[str], arguments: Sequence[object], env: Mapping[str, str]) -> Outcome:
    command = [*network, LLMDOCTOR, "check", "--json", *map(str, arguments)]
    done = subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True, timeout=2 * SECONDS)
    assert done.stdout and "Traceback" not in done.stderr, done.stderr
    return done.returncode, json.loads(done.stdout)
