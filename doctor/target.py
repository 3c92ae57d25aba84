"""Where a deploy will run. Observers are handed one, and never read the doctor's own process."""

import os
import platform
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

HOST_ROOT = Path("/")
ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}
MAX_LINKS = 40  # where Linux gives up on a path


@dataclass(frozen=True)
class Platform:
    os: str  # linux, darwin, windows
    arch: str  # x86_64, aarch64, ...


@dataclass(frozen=True)
class Target:
    """A root file system, an environment and a platform. Its methods take paths as the target spells them."""

    root: Path
    env: Mapping[str, str]
    platform: Platform
    image: "Target | None" = None  # where the software lies, if that is not here
    # These describe an image.
    folder: str = "/"
    entrypoint: tuple[str, ...] = ()
    runs_ldconfig: bool = False  # NVIDIA's container toolkit does, as it adds the host's driver
    lease: object = field(default=None, compare=False, repr=False)  # keeps the root in the cache while this lives

    @property
    def software(self) -> "Target":
        return self.image or self

    @property
    def is_host(self) -> bool:
        return self.root == HOST_ROOT

    @classmethod
    def here(cls) -> "Target":
        """Describes this process as it is now. Later changes to its environment do not show."""
        arch = platform.machine().lower()
        return cls(HOST_ROOT, dict(os.environ), Platform(platform.system().lower(), ARCHITECTURES.get(arch, arch)))

    def with_variables(self, changes: Mapping[str, str | None]) -> "Target":
        return replace(self, env=changed_variables(self.env, changes))

    def file(self, path: str) -> Path:
        """Gives the place at which the doctor can open that path."""
        if self.is_host:
            return Path(path)
        return self.root / self.real_path(path).lstrip("/")

    def real_path(self, path: str) -> str:
        """Follows links as a process inside the root would, so that none leads out of it."""
        if self.is_host:
            return os.path.realpath(path)
        return path_within(str(self.root), os.path.join(self.folder, path))

    def absolute(self, path: str) -> str:
        return os.path.abspath(path) if self.is_host else os.path.normpath(os.path.join(self.folder, path))

    def glob(self, folder: str, pattern: str) -> list[str]:
        base = self.file(folder)
        return [os.path.join(folder, found.relative_to(base)) for found in sorted(base.glob(pattern))]

    def expand_user(self, path: str) -> str:
        home = self.env.get("HOME")
        return home.rstrip("/") + path[1:] if home and path.partition("/")[0] == "~" else os.path.expanduser(path)

    def which(self, name: str, search_path: str | None = None) -> str | None:
        """Finds a program on `search_path`, which is the target's PATH unless it is given."""
        folders = self.env.get("PATH", os.defpath) if search_path is None else search_path
        if self.is_host:
            return shutil.which(name, path=folders)
        candidates = [name] if "/" in name else [os.path.join(folder, name) for folder in folders.split(":")]
        return next((path for path in candidates if shutil.which(self.file(path))), None)


def path_within(root: str, path: str) -> str:
    """Resolves a path as a process whose root is that folder would."""
    done, pending, links = "", path.split("/")[::-1], 0
    while pending:
        part = pending.pop()
        if part in ("", "."):
            continue
        step = done.rpartition("/")[0] if part == ".." else f"{done}/{part}"
        if part == ".." or not os.path.islink(root + step):
            done = step
        elif (links := links + 1) > MAX_LINKS:
            return "/(a loop of links)"
        else:
            link = os.readlink(root + step)
            done = "" if link.startswith("/") else done
            pending += link.split("/")[::-1]
    return done or "/"


def changed_variables(env: Mapping[str, str], changes: Mapping[str, str | None]) -> dict[str, str]:
    """Applies the changes, in which None unsets a variable."""
    return {name: value for name, value in {**env, **changes}.items() if value is not None}
