"""What kind of host this is, and its file systems' room."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from doctor.facts.machine import Space
from doctor.small_files import text_of

DISPLAY_CLASS = "0x03"


def container(root: Path, env: Mapping[str, str]) -> str | None:
    cgroups = text_of(root / "proc/1/cgroup")
    if "KUBERNETES_SERVICE_HOST" in env or "kubepods" in cgroups:
        return "kubernetes"
    if (root / ".dockerenv").exists() or "/docker" in cgroups:
        return "docker"
    if os.path.exists(root / "run/.containerenv"):
        return "podman"
    if (root / ".singularity.d").exists():
        return "apptainer"
    return "lxc" if "/lxc" in cgroups or env.get("container") == "lxc" else None


def is_wsl(root: Path) -> bool:
    return "microsoft" in text_of(root / "proc/sys/kernel/osrelease").lower()


def pci_classes(root: Path, vendor: str) -> list[str]:
    """Lists the class of each device by that vendor. The bus shows even in a container that was given no GPU."""
    devices = root.glob("sys/bus/pci/devices/*")
    return [text_of(device / "class") for device in devices if text_of(device / "vendor") == vendor]


def space(path: Path) -> Space | None:
    """Measures the file system that holds `path`, or would once it is created."""
    existing = next((folder for folder in (path, *path.parents) if os.path.exists(folder)), path)
    try:
        usage = shutil.disk_usage(existing)
    except OSError:
        return None
    return Space(str(path), usage.total, usage.free, os.access(existing, os.W_OK))
