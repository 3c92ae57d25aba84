"""Published wheels, fetched by pip with its own settings and kept as their sources and a reading of their binaries."""

import contextlib
import email.parser
import fnmatch
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path

import msgspec
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from doctor.binaries.elf import DT_NEEDED, Elf
from doctor.binaries.fatbin import gpu_code
from doctor.facts import Fact
from doctor.facts.library import GpuCode

PYTHON = "3.12"
PLATFORMS = ("manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 44)))
WHEELS_FOR_LINUX = ("--only-binary=:all:", f"--python-version={PYTHON}", *(f"--platform={each}" for each in PLATFORMS))
MARKERS = {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64", "python_version": PYTHON}
CUDA_RUNTIME = re.compile(r"libcudart[\w-]*\.so\.(\d+)")
SUMMARY = "wheel.json"


class Unavailable(Exception):
    """A wheel that the index does not have for Linux on x86-64."""


class Binary(Fact, frozen=True):
    gpu_code: tuple[GpuCode, ...]
    cuda_major: int | None  # of the runtime that it links to


class Wheel(Fact, frozen=True, kw_only=True):
    folder: str  # holds its Python sources, laid out as in site-packages
    requires: tuple[str, ...]
    binaries: dict[str, Binary]  # by their paths within site-packages

    def pins(self, extras: Iterable[str]) -> dict[str, str]:
        """Gives the version of each package that it requires in one version alone."""
        pinned = {}
        for requirement in map(Requirement, self.requires):
            marker = requirement.marker
            applies = marker is None or any(marker.evaluate(MARKERS | {"extra": extra}) for extra in ("", *extras))
            exact = [
                each.version for each in requirement.specifier if each.operator == "==" and "*" not in each.version
            ]
            if applies and exact:
                pinned[str(canonicalize_name(requirement.name))] = exact[0]
        return pinned


def published_versions(distribution: str) -> list[Version]:
    listing = _pip("index", "versions", distribution, *WHEELS_FOR_LINUX)
    versions = listing.partition("Available versions:")[2].splitlines()[0]
    return sorted(version for version in map(Version, versions.split(",")) if not version.local)


def fetch(distribution: str, version: str, binaries: Iterable[str], cache: Path) -> Wheel:
    """Reads the compiled files that match `binaries`. The wheel itself is deleted at once, for it may be a gigabyte."""
    folder = cache / f"{distribution}-{version}"
    if not (folder / SUMMARY).exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            # With ==, a local build such as 2.8.0+cpu would be preferred.
            wanted = f"{distribution}==={version}"
            _pip("download", wanted, "--no-deps", "--no-cache-dir", "--dest", scratch, *WHEELS_FOR_LINUX)
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as archive:
                wheel = _unpack(archive, tuple(binaries), folder, scratch)
        (folder / SUMMARY).write_bytes(msgspec.json.encode(wheel))
    return msgspec.json.decode((folder / SUMMARY).read_bytes(), type=Wheel)


def _unpack(archive: zipfile.ZipFile, patterns: tuple[str, ...], folder: Path, scratch: str) -> Wheel:
    names = archive.namelist()
    archive.extractall(folder, [name for name in names if name.endswith(".py")])
    metadata = next(name for name in names if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
    requires = email.parser.BytesHeaderParser().parsebytes(archive.read(metadata)).get_all("Requires-Dist", [])
    compiled = sorted(name for name in names if any(_matches(name, pattern) for pattern in patterns))
    binaries = {name: _read_and_delete(archive.extract(name, scratch)) for name in compiled}
    return Wheel(folder=str(folder), requires=tuple(requires), binaries=binaries)


def _matches(name: str, pattern: str) -> bool:
    """Matches as a glob on disk does, where a star stays within one folder."""
    return name.count("/") == pattern.count("/") and fnmatch.fnmatchcase(name, pattern)


def _read_and_delete(path: str) -> Binary:
    with contextlib.closing(Elf(path)) as elf:
        majors = [int(found[1]) for found in map(CUDA_RUNTIME.match, elf.strings(DT_NEEDED)) if found]
        binary = Binary(gpu_code(elf), max(majors, default=None))
    Path(path).unlink()
    return binary


def _pip(*arguments: str) -> str:
    done = subprocess.run([sys.executable, "-m", "pip", *arguments], capture_output=True, text=True)
    if "No matching distribution" in done.stderr:
        raise Unavailable(done.stderr.strip().splitlines()[-1])
    if done.returncode:
        raise OSError(f"pip {arguments[0]} failed: {done.stderr.strip()}")
    return done.stdout
