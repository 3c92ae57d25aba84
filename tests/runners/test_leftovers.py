"""A killed server leaves no shared memory or socket behind, and nobody else's is touched."""

import os
import socket
import sys
import tempfile
import uuid
from pathlib import Path

import pytest

from doctor.process import Child

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows what a process holds")

SERVER = """
import json, mmap, multiprocessing, os, socket, sys, time
from multiprocessing.shared_memory import SharedMemory
from kernels_probe.channel import emit
folder, awaited = sys.argv[1:]
while not os.path.exists(awaited):
    time.sleep(0.05)
theirs = mmap.mmap(os.open(awaited, os.O_RDWR), 0)
queue, lock = SharedMemory(create=True, size=1 << 20), multiprocessing.get_context("spawn").Lock()
listener, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
listener.bind(f"{folder}/own")
client.connect(f"{folder}/theirs")
emit("made", paths=[f"/dev/shm/{queue.name}", f"/dev/shm/sem.{lock._semlock.name[1:]}", f"{folder}/own"])
time.sleep(600)
"""


@pytest.fixture
def names():
    paths = [Path("/dev/shm", f"psm_{uuid.uuid4().hex}") for _ in range(2)]
    yield paths
    for path in paths:
        path.unlink(missing_ok=True)


@pytest.mark.parametrize("shared_since", ["before the start", "after the start"])
@pytest.mark.parametrize("is_aborted", [False, True])
def test_only_what_the_server_made_is_removed(names, shared_since, is_aborted):
    shared, unrelated = names
    if shared_since == "before the start":
        shared.write_bytes(b"x")
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as theirs:
        job = {"command": [sys.executable, "-c", SERVER, folder, str(shared)], "folder": "/", "env": dict(os.environ)}
        with Child.of_module("doctor.runners.server.supervisor", job, os.environ) as child:
            theirs.bind(f"{folder}/theirs")
            theirs.listen()
            unrelated.write_bytes(b"x")
            held = None
            if shared_since == "after the start":
                held = open(f"{shared}.new", "wb", buffering=0)  # noqa: SIM115
                held.write(b"x")
                os.rename(held.name, shared)
            made = next(event for event in child.events(60) if event["event"] == "made")["paths"]
            assert all(map(os.path.exists, made))
            if is_aborted:
                child.dump_stacks()
        if held:
            held.close()
        assert list(filter(os.path.exists, made)) == []
        assert (shared.exists(), unrelated.exists(), os.listdir(folder)) == (True, True, ["theirs"])
