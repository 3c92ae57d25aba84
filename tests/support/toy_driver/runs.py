"""Sends dry-run jobs to a child, as the doctor does."""

import os
import sys
from pathlib import Path

import kernels_probe
from doctor.process import Child

MIB = 1 << 20
GPU = {"name": "Toy GPU", "capability": [9, 0], "total_bytes": 4096 * MIB, "free_bytes": 4096 * MIB, "context_bytes": 0}


class DryRuns:
    """One child that takes one job after another."""

    def __init__(self, scratch, env=None, launcher=()):
        self.scratch, self.env, self.launcher, self.child = scratch, env, launcher, None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.child:
            self.child.close()

    def send(self, *arguments, **fields):
        job = {
            "job": "dry_run",
            "driver": str(Path(__file__).parent),
            "gpus": [GPU],
            "program": ["toy"],
            "arguments": list(map(str, arguments)),
            "control_arguments": None,
            "folder": str(self.scratch),
            "scratch": str(self.scratch),
            "trust_remote_code": False,
        } | fields
        if self.child:
            self.child.send(job)
        else:
            main = str(Path(kernels_probe.__file__).with_name("__main__.py"))
            self.child = Child([sys.executable, *self.launcher, main], job, self.env or os.environ)

    def __call__(self, *arguments, **fields):
        self.send(*arguments, **fields)
        answers = [event for event in self.child.events(120) if event["event"] == "answer"]
        assert len(answers) == 1, "\n".join(self.child.log)
        return answers[0]
