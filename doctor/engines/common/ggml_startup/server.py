"""A program that serves for the length of a dry run, and the calls to it."""

import contextlib
import http.client
import json
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from kernels_probe.channel import Job

POLL_SECONDS = 0.02
ASSERTION = re.compile(r"GGML_ASSERT.*")
VARIABLES = {
    "GGML_NO_BACKTRACE": "1",  # for which it would start a debugger
    # The stand-in for NVIDIA's driver does not keep the other back ends from a GPU.
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "-1",
    "ROCR_VISIBLE_DEVICES": "-1",
    "VK_DRIVER_FILES": "/dev/null",
    "VK_ICD_FILENAMES": "/dev/null",
    "ONEAPI_DEVICE_SELECTOR": "*:cpu",
}


class CallFailed(Exception):
    """The server answered with an error, or with no status if it went away."""

    def __init__(self, words: str, status: int | None = None) -> None:
        super().__init__(words)
        self.status = status


class Server(contextlib.ExitStack):
    """Use it in a `with` block, whose end kills the program and all that it started."""

    def __init__(self, address: str | tuple[str, int], job: Job) -> None:
        """Takes the path of a Unix socket, or a host and a port. A call past the job's patience raises TimeoutError."""
        super().__init__()
        self._address, self._folder, self._scratch = address, job["folder"], job["scratch"]
        self._deadline = time.monotonic() + job["patience"]
        self._log = Path(self.enter_context(tempfile.TemporaryDirectory(dir=self._scratch)), "log")

    @property
    def log(self) -> str:
        """Gives what it has printed, without the folders of the copies."""
        return re.sub(rf"{re.escape(self._scratch)}\S*/", "", self._log.read_text(errors="replace"))

    @property
    def last_words(self) -> str:
        log = self.log
        return found[0] if (found := ASSERTION.search(log)) else "".join(log.strip().splitlines()[-1:])

    def start(
        self, command: Sequence[str], confine: Callable[[], None], health_path: str, handles: Sequence[int] = ()
    ) -> bool:
        """Waits until the program is ready or has ended, and tells which."""
        with self._log.open("wb") as log:
            process = subprocess.Popen(
                command, cwd=self._folder, stdout=log, stderr=log, preexec_fn=confine, pass_fds=handles
            )
        self.callback(_kill_tree, process)
        while process.poll() is None:
            with contextlib.suppress(CallFailed):
                self.call(health_path, None)
                return True
            time.sleep(POLL_SECONDS)
        return False

    def call(self, path: str, content: Mapping[str, Any] | None) -> Any:
        """Posts JSON to a path, or gets it, and gives the reply's."""
        try:
            status, body = self._exchange(path, content)
        except TimeoutError:
            raise
        except (OSError, http.client.HTTPException) as error:
            raise CallFailed("the server went away") from error
        try:
            reply = json.loads(body)
        except ValueError as error:
            raise CallFailed(f"status {status}, with no JSON") from error
        if status != http.client.OK:
            problem = reply.get("error", "")
            raise CallFailed(problem.get("message", "") if isinstance(problem, dict) else problem, status)
        return reply

    def _exchange(self, path: str, content: Mapping[str, Any] | None) -> tuple[int, bytes]:
        if (seconds := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX if isinstance(self._address, str) else socket.AF_INET)
            connection.sock.settimeout(seconds)
            connection.sock.connect(self._address)
            body = json.dumps(content) if content else None
            connection.request("POST" if body else "GET", path, body, {"Content-Type": "application/json"})
            reply = connection.getresponse()
            return reply.status, reply.read()


def _kill_tree(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(psutil.Error):
        descendants = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
        for descendant in descendants:
            with contextlib.suppress(psutil.Error):
                descendant.kill()
    process.kill()
    process.wait()
