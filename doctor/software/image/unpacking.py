"""Lays layers over each other in a folder, as a container runtime would, and never writes outside it."""

import os
import posixpath
import shutil
from pathlib import Path

from doctor.software.image.extraction import Budget, Member, as_bad_layer, members_of, require_room
from doctor.target import path_within

WHITEOUT, OPAQUE = ".wh.", ".wh..wh..opq"
DEEPEST_PATH = 200


class Unpacker:
    """A root that layers are applied to. Each path is resolved inside it, and its last part is never followed."""

    def __init__(self, root: Path) -> None:
        self._root, self._budget = str(root), Budget(root)
        self._of_this_layer: set[int] = set()  # hashes, since the paths themselves could fill the memory
        self._last_folder: tuple[str, str] | None = None  # as it was named, and where that led

    def apply(self, layer: Path, diff_id: str) -> None:
        """Lays an extracted layer over what is there."""
        self._of_this_layer.clear()
        with as_bad_layer(diff_id, Path(self._root)):
            for member in members_of(layer):
                self._budget.spend(0)
                self._apply_member(member, layer)

    def confine_links(self) -> None:
        """Rewrites each link that could lead out, so that even a reader that knows of no root stays inside it."""
        pending = ["/"]
        while pending:
            folder = pending.pop()
            for entry in list(os.scandir(self._root + folder)):
                if entry.is_symlink():
                    self._confine(folder, entry.path)
                elif entry.is_dir():
                    pending.append(posixpath.join(folder, entry.name))

    def _confine(self, folder: str, link: str) -> None:
        written = os.readlink(link)
        if written.startswith("/") or ".." in written.split("/"):
            parent, name = posixpath.split(posixpath.join(folder, written))
            place = posixpath.normpath(posixpath.join(path_within(self._root, parent), name))
            os.unlink(link)
            os.symlink(posixpath.relpath(place, folder), link)

    def _apply_member(self, member: Member, layer: Path) -> None:
        named_folder, name = _split(member.name)
        if not name or f"/{WHITEOUT}" in named_folder:  # the root itself, or the bookkeeping of AUFS
            return
        folder = self._made_folder(named_folder)
        if name == OPAQUE:
            self._hide_contents(folder)
        elif name.startswith(WHITEOUT):
            if (hidden := name.removeprefix(WHITEOUT)) not in ("", ".", ".."):
                self._hide(posixpath.join(folder, hidden))
        else:
            path = posixpath.join(folder, name)
            self._of_this_layer.add(hash(path))
            self._create(member, self._root + path, layer)

    def _made_folder(self, named: str) -> str:
        if self._last_folder is None or self._last_folder[0] != named:
            folder = step = path_within(self._root, named)
            if folder.count("/") > DEEPEST_PATH:
                raise ValueError(f"its folders are nested more than {DEEPEST_PATH} deep")
            os.makedirs(self._root + folder, exist_ok=True)
            while step != "/":
                self._of_this_layer.add(hash(step))
                step = posixpath.dirname(step)
            self._last_folder = named, folder
        return self._last_folder[1]

    def _create(self, member: Member, place: str, layer: Path) -> None:
        """Leaves out devices and pipes. A file is replaced and never written to, since other images share it."""
        if not (member.kind == "folder" and _is_folder(place)):
            self._remove(place)
        if member.kind == "folder":
            os.makedirs(place, exist_ok=True)
            os.chmod(place, member.mode & 0o777 | 0o700)
        elif member.kind == "symlink":
            os.symlink(member.link, place)
            self._last_folder = None
        elif member.kind == "hard link":
            self._hard_link(member.link, place)
        elif member.kind == "file":
            self._link(f"{layer}/{member.number}", place)

    def _link(self, original: str, place: str) -> None:
        try:
            os.link(original, place)
        except OSError:  # not every file system has hard links, and any other trouble stops the copy too
            require_room(Path(self._root), os.path.getsize(original))
            shutil.copy2(original, place)

    def _hard_link(self, named: str, place: str) -> None:
        folder, name = _split(named)
        original = self._root + posixpath.join(path_within(self._root, folder), name)
        if os.path.islink(original):
            os.symlink(os.readlink(original), place)
            self._last_folder = None
        elif os.path.exists(original):  # or else it was a device
            self._link(original, place)

    def _hide(self, path: str) -> None:
        """Applies a whiteout, which hides only what lower layers put there, wherever it stands in its own."""
        if hash(path) not in self._of_this_layer:
            self._remove(self._root + path)
        elif _is_folder(self._root + path):
            self._hide_contents(path)

    def _hide_contents(self, folder: str) -> None:
        for name in os.listdir(self._root + folder):
            self._hide(posixpath.join(folder, name))

    def _remove(self, place: str) -> None:
        if os.path.lexists(place):
            (shutil.rmtree if _is_folder(place) else os.unlink)(place)
            self._last_folder = None


def _split(name: str) -> tuple[str, str]:
    """Splits a path into its folder and its name. As in a runtime, `..` stops at the root."""
    return posixpath.split(posixpath.normpath("/" + name.lstrip("/")))


def _is_folder(place: str) -> bool:
    return not os.path.islink(place) and os.path.isdir(place)
