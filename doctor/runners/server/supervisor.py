"""Starts a server as its own child, so that the server ends with the doctor however the doctor ends."""

import os
import subprocess
import sys

from kernels_probe import descendants
from kernels_probe.channel import Job, emit, serve


def run(job: Job) -> None:
    if not job.get("is_container"):  # a runtime's monitor must outlive its client, or the container is never cleared
        descendants.adopt_orphans()
    server = subprocess.Popen(job["command"], cwd=job["folder"], env=job["env"])
    emit("started", pid=server.pid)
    emit("exited", returncode=_exit_status(server))


def _exit_status(server: subprocess.Popen[bytes]) -> int:
    """Waits for the server, and reaps orphans as init would, since the server may wait for one to vanish."""
    if sys.platform != "linux":
        return server.wait()
    while True:
        pid, status = os.wait()
        if pid == server.pid:
            return os.waitstatus_to_exitcode(status)


if __name__ == "__main__":
    serve(run)
