"""Environments and snapshots as files, for tests that go through the command line."""

import importlib.metadata
import venv
from pathlib import Path

import msgspec

from doctor.facts.report import Snapshot
from doctor.report.documents import stamp


def cuda_python(folder, *distributions):
    """The real transformers beside the metadata of a CUDA build of torch. It can be read, not run."""
    venv.create(folder, symlinks=True)
    site = next(folder.glob("lib/*/site-packages"))
    real = Path(importlib.metadata.distribution("transformers").locate_file(""))
    for entry in (real / "transformers", *real.glob("*.dist-info")):
        (site / entry.name).symlink_to(entry)
    for name in ("torch", "accelerate", *(each.partition("-")[0] for each in distributions)):
        (site / name).mkdir()
        (site / name / "__init__.py").touch()
    for name in distributions:
        (site / f"{name}.dist-info").mkdir()
    (site / "torch/version.py").write_text("__version__ = '2.13.0+cu128'\ncuda = '12.8'\n")
    return folder / "bin/python"


def write_snapshot(path, machine):
    path.write_bytes(msgspec.json.encode(Snapshot(**stamp(), machine=machine)))
    return path
