"""What runs in a Ray worker. It is sent there whole, so it may import only the standard library."""

from __future__ import annotations

import importlib.machinery
import io
import json
import os
import platform
import subprocess
import sys
import tempfile
import zipfile
from collections import deque
from typing import Any

LAST_LINES = 20
# It waits for its input to close, as that does when the worker ends in any way, and then removes the folder.
CLEANUP = 'exec 3<&0; (cat <&3 >/dev/null; rm -rf "$0") >/dev/null 2>&1 &'


class NodeAgent:
    """A Ray actor that unpacks the runtime bundle, and runs the doctor in a child of the worker's interpreter."""

    def __init__(self, bundle: bytes, module: str, marker: str) -> None:
        self._marker, self._doing = marker, "starting the doctor"
        folder = tempfile.mkdtemp(prefix="llmdoctor-")
        self._cleanup = subprocess.Popen(["sh", "-c", CLEANUP, folder], stdin=subprocess.PIPE, start_new_session=True)
        _unpack(bundle, folder)
        self._child = subprocess.Popen(
            [sys.executable, folder, module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=_initial_environment(),
            start_new_session=True,
            text=True,
            errors="replace",
        )

    def doing(self) -> str:
        return self._doing

    def ask(self, job: dict[str, Any]) -> dict[str, Any]:
        """Gives the child's answer, or else the end of its log."""
        assert self._child.stdin and self._child.stdout
        said: deque[str] = deque(maxlen=LAST_LINES)
        answer: dict[str, Any] = {}
        try:
            print(json.dumps(job), file=self._child.stdin, flush=True)
        except BrokenPipeError:
            said.append("It had ended before it was asked.")
        for line in self._child.stdout:
            text, marked, rest = line.rstrip().partition(self._marker)
            event: dict[str, Any] = json.loads(rest) if marked else {"event": "text"}
            if event["event"] == "done":
                return answer
            if event["event"] == "exception":
                return {"crash": ["{type}: {message}".format(**event["chain"][0])]}
            if event["event"] == "step":
                self._doing = event["text"]
            elif event["event"] == "answer":
                answer = event
            elif text:
                said.append(text)
        return {"crash": [*said, f"It ended with status {self._child.wait()} while {self._doing}."]}


def _unpack(bundle: bytes, folder: str) -> None:
    """Unpacks the bundle, but for what was compiled for another interpreter, where the node's own copy serves."""
    with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
        contents = json.loads(archive.read("llmdoctor-bundle.json"))
        for files in contents["distributions"]:
            suffixes = {
                "." + os.path.basename(name).split(".", 1)[1] for name in files if name.endswith((".so", ".pyd"))
            }
            is_same_system = contents["system"] == [sys.platform, platform.machine()]
            if not suffixes or (is_same_system and suffixes <= set(importlib.machinery.EXTENSION_SUFFIXES)):
                archive.extractall(folder, files)


def _initial_environment() -> dict[str, str]:
    """Gives the variables that the worker started with, before Ray hid the GPUs that it was not given."""
    if not os.path.exists("/proc/self/environ"):
        return dict(os.environ)
    with open("/proc/self/environ", "rb") as file:
        settings = (os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0"))
        return {name: value for name, is_set, value in settings if name and is_set}
