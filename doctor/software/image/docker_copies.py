"""The copies of cached images that Docker was given, because it cannot run a folder. They lie in Docker's own store."""

import subprocess
from collections.abc import Mapping
from pathlib import Path

REPOSITORY = "localhost/llmdoctor-image"
ANSWER_SECONDS = 30.0


def copy_name(root: Path) -> str:
    return f"{REPOSITORY}:{root.name}"


def copies(docker: str, env: Mapping[str, str]) -> dict[str, str]:
    """Gives each copy's tag, and its size in Docker's words. There are none where Docker does not answer."""
    listing = _asked([docker, "image", "ls", "--format", "{{.Tag}} {{.Size}}", REPOSITORY], env)
    return dict(line.partition(" ")[::2] for line in listing.splitlines())


def drop_orphans(docker: str, images: Path, env: Mapping[str, str]) -> None:
    """Removes the copies of images that have left the cache. Docker keeps any that a container is using."""
    for tag in copies(docker, env):
        if not (images / tag).is_dir():
            _asked([docker, "image", "rm", f"{REPOSITORY}:{tag}"], env)


def _asked(command: list[str], env: Mapping[str, str]) -> str:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=env, timeout=ANSWER_SECONDS, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace")
