"""Where this interpreter would find its packages. Nothing is imported from them."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
import sysconfig

from kernels_probe.channel import Job, emit


def run(job: Job) -> None:
    found = {name: _locate(name) for name in job["modules"]}
    emit(
        "interpreter",
        version=".".join(map(str, sys.version_info[:3])),
        executable=sys.executable,
        extension_suffixes=importlib.machinery.EXTENSION_SUFFIXES,
        path=sys.path,
        has_headers=any(os.path.exists(os.path.join(folder, "Python.h")) for folder in _include_folders()),
        modules={name: place for name, place in found.items() if place},
    )


def _include_folders() -> list[str]:
    return [sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY") or ""]


def _locate(name: str) -> str | None:
    """Finds a package through the import system, which honours editable installs and .pth files."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    if spec is None or spec.origin is None:  # with no origin, it is a folder that an uninstall left behind
        return None
    return next(iter(spec.submodule_search_locations or [spec.origin]))
