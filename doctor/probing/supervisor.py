"""Starts a server as its own child, so that the server ends with the doctor however the doctor ends."""

import subprocess

from kernels_probe.channel import Job, emit, serve


def run(job: Job) -> None:
    server = subprocess.Popen(job["command"], cwd=job["folder"], env=job["env"])
    emit("started", pid=server.pid)
    emit("exited", returncode=server.wait())


if __name__ == "__main__":
    serve(run)
