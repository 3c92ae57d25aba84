"""Which files a deploy file may make the doctor read. In a pull request, any other would leak the runner's."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path

from doctor.errors import UsageError

OUTSIDE = "{} lies outside the checkout, so it was not read. To allow that, pass --allow-read with it or its folder."
GIT = ".git"  # a runner keeps its token there

# None where the caller typed the command, and so named its files.
_roots: ContextVar[tuple[Path, ...] | None] = ContextVar("roots", default=None)


class Withheld(UsageError):
    """The error for a file that is here, and may not be read."""


@contextlib.contextmanager
def confined(named: Sequence[str], allowed: Sequence[str]) -> Iterator[None]:
    """Limits this thread's reads to the checkout, what --file has `named`, and what --allow-read has `allowed`."""
    own = _checkout_of(Path.cwd())
    # What is named inside the checkout adds nothing, since a pull request can turn it into a link to anywhere.
    paths = (Path(os.path.abspath(os.path.expanduser(name))) for name in named)
    elsewhere = [path for path in paths if not path.is_relative_to(own)]
    folders = [_checkout_of(_real(path if os.path.isdir(path) else path.parent)) for path in elsewhere]
    chosen = [*elsewhere, *(Path(os.path.expanduser(each)) for each in allowed)]
    token = _roots.set((own, *folders, *map(_real, chosen)))
    try:
        yield
    finally:
        _roots.reset(token)


def is_withheld(path: str | Path) -> bool:
    """Tells a file that is here and may not be read. Every reader asks before it opens one."""
    roots = _roots.get()
    if roots is None or not os.path.exists(path):
        return False
    return not any(_lies_in(root, path) for root in roots)


def is_in_checkout(path: str | Path) -> bool:
    """Tells whether a path, which need not exist, leads into the checkout around the working folder."""
    return _lies_in(_checkout_of(Path.cwd()), os.path.expanduser(path))


def leaves_checkout(path: str | Path) -> bool:
    """Tells a path that seems to lie in the checkout, and that a link there leads out of it."""
    checkout = _checkout_of(Path.cwd())
    is_repository = os.path.exists(checkout / GIT)  # elsewhere, a link is its owner's own
    seems_inside = Path(os.path.abspath(path)).is_relative_to(checkout)
    return is_repository and seems_inside and not _real(path).is_relative_to(checkout)


def _lies_in(root: Path, path: str | Path) -> bool:
    real = _real(path)
    return real.is_relative_to(root) and GIT not in real.relative_to(root).parts


def require_allowed(path: str | Path, name: str) -> None:
    """Refuses a file that may not be read. `name` is what the error calls it."""
    if is_withheld(path):
        raise Withheld(OUTSIDE.format(name))


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def _checkout_of(folder: Path) -> Path:
    """Finds the git checkout around a folder. A home folder that is kept in git does not count."""
    home = _real(os.path.expanduser("~"))
    above = (each for each in (folder, *folder.parents) if not home.is_relative_to(each))
    return next((each for each in above if os.path.exists(each / GIT)), folder)
