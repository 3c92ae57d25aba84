"""The child's side of the protocol: jobs in on standard input, marked JSON lines out."""

from __future__ import annotations

import faulthandler
import json
import os
import select
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

from kernels_probe import descendants

MARKER = "\x1ellmdoctor "
TRAP_PIPE = "LLMDOCTOR_TRAP_PIPE"
Job = dict[str, Any]

_writing = threading.Lock()


def emit(event: str, **fields: Any) -> None:
    with _writing:
        assert sys.__stdout__ is not None
        sys.__stdout__.write(MARKER + json.dumps({"event": event, **fields}) + "\n")
        sys.__stdout__.flush()


def step(text: str) -> None:
    """Reports a step, which is shown as progress and names the place if the process dies here."""
    emit("step", text=text)


def describe(error: BaseException) -> list[dict[str, str]]:
    """Lists the chain of exceptions, outermost first, with the causes that `from None` would hide."""
    import traceback

    chain: list[dict[str, str]] = []
    link: BaseException | None = error
    while link is not None and len(chain) < 20:
        frames = traceback.extract_tb(link.__traceback__)
        place = f"{frames[-1].filename}:{frames[-1].lineno} in {frames[-1].name}" if frames else ""
        chain.append({"type": type(link).__name__, "message": str(link)[:4000], "place": place})
        link = link.__cause__ or link.__context__
    return chain


def serve(run: Callable[[Job], None]) -> None:
    """Runs jobs one after another, so that torch is imported once."""
    jobs = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a library that asks a question must not wait for the answer
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would be as large as the model
        threading.Thread(target=_die_with_the_doctor, args=(jobs.fileno(),), daemon=True).start()
    faulthandler.enable()
    if TRAP_PIPE in os.environ:
        from kernels_probe import trap

        trap.install(int(os.environ.pop(TRAP_PIPE)))
    try:
        for line in jobs:
            try:
                run(json.loads(line))
                emit("done")
            except BaseException as error:
                emit("exception", chain=describe(error))
    finally:  # the pipes have closed, so the doctor is gone
        descendants.kill_descendants()
        os._exit(0)  # tearing down a CUDA context can hang or crash, and proves nothing


def _die_with_the_doctor(pipe: int) -> None:
    hangup = select.poll()
    hangup.register(pipe, select.POLLHUP)
    hangup.poll()
    descendants.kill_descendants()
    os.killpg(0, signal.SIGKILL)
    os._exit(1)  # a container's first process cannot kill itself
