"""A slow download is no stall, and one that breaks off is taken up where it stopped."""

import hashlib
import random
import sys
import time
from pathlib import Path

import pytest

from doctor.facts.base import MIB
from doctor.facts.model import Checkpoint, Download
from doctor.facts.runs import Failure
from doctor.progress import Progress
from doctor.runners.download import fetch
from doctor.target import Target
from tests.support.hub import COMMIT, Handler

NAME = "model.safetensors"
PIECE = 64 << 10


class Weights:
    """One large file on the test's Hub, which is named by its hash, as on the real one."""

    def __init__(self, hub, size):
        self.hub, self.content = hub, random.Random(0).randbytes(size)
        self.pause, self.stops_at, self.starts = 0, size, []
        self.repository = Path(hub.env["HF_HOME"], "hub", "models--acme--tiny")
        answers = dict.fromkeys(("do_GET", "do_HEAD"), lambda handler: self.answer(handler))
        hub.RequestHandlerClass = type("OneFile", (Handler,), answers)

    def answer(self, handler):
        size, start = len(self.content), int((handler.headers["Range"] or "=0-").partition("=")[2].partition("-")[0])
        headers = {"ETag": f'"{hashlib.sha256(self.content).hexdigest()}"', "X_Repo_Commit": COMMIT}
        headers |= {"Content_Range": f"bytes {start}-{size - 1}/{size}"} if start else {}
        if start >= self.stops_at or not handler.path.endswith(NAME):
            handler.reply(403)
            return
        handler.reply(206 if start else 200, Content_Length=size - start, **headers)
        if handler.command == "GET":
            self.starts.append(start)
            for offset in range(start, self.stops_at, PIECE):
                handler.wfile.write(self.content[offset : offset + PIECE])
                time.sleep(self.pause)
            if self.stops_at < size:
                time.sleep(2)

    def fetched(self, patience):
        download = Download("acme/tiny", COMMIT, (NAME,), len(self.content))
        folder = str(self.repository / "snapshots" / COMMIT)
        part = Checkpoint(id="acme/tiny", source="hub", folder=folder, download=download)
        result = fetch(part, Target.here().with_variables(self.hub.env).env, patience, Progress())
        return result if isinstance(result, Failure) else Path(result.folder, NAME).read_bytes() == self.content

    def partial_files(self):
        return list(self.repository.glob("blobs/*.incomplete"))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts a connection's bytes")
def test_bytes_that_wait_in_memory_are_no_stall(hub):
    weights = Weights(hub, 6 * MIB)  # huggingface-hub writes nothing before it has 10 MiB
    weights.pause = 0.1
    assert (weights.fetched(patience=5), weights.partial_files()) == (True, [])


@pytest.mark.parametrize(("is_spoilt", "starts"), [(False, [10 * MIB]), (True, [10 * MIB, 0])])
def test_what_arrived_is_used_if_it_is_sound(hub, is_spoilt, starts):
    weights = Weights(hub, 14 * MIB)
    weights.stops_at = 10 * MIB
    assert weights.fetched(patience=30).inconclusive
    [partial] = weights.partial_files()
    if is_spoilt:
        partial.write_bytes(bytes(10 * MIB))
    weights.stops_at, weights.starts = 14 * MIB, []
    assert (weights.fetched(patience=30), weights.starts, weights.partial_files()) == (True, starts, [])
