"""Searches a folder for deploy files, and says what it could not look into."""

import mmap
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from doctor.errors import UsageError
from doctor.facts.base import some_of
from doctor.workloads.allowed_paths import GIT, is_withheld
from doctor.workloads.other_files import DEPLOYS

MAX_FILES = 2000
LARGE_JSON_BYTES = 5_000_000  # most are data, such as a tokenizer's, and are not worth reading in
NEVER_DEPLOYS = (GIT, "node_modules")
HIDDEN, OUTSIDE, UNREADABLE = "they are hidden", "they lead out of the checkout", "they cannot be read"


@dataclass
class FolderSearch:
    is_candidate: Callable[[str], bool]  # by a file's name
    _left_out: dict[str, list[str]] = field(default_factory=dict)  # by the reason
    _visited: set[str] = field(default_factory=set)

    @property
    def notes(self) -> list[str]:
        return [f"Not searched, since {why}: {some_of(paths)}." for why, paths in self._left_out.items()]

    def files_in(self, folder: str) -> list[str]:
        found: list[str] = []
        for parent, folders, names in os.walk(folder, onerror=self._note_error, followlinks=True):
            self._visited.add(os.path.realpath(parent))
            folders[:] = [name for name in sorted(folders) if self._enters(os.path.join(parent, name))]
            found += self._readable(parent, names)
            if len(found) > MAX_FILES:
                raise UsageError(f"--file: {folder} holds too many files: the limit is {MAX_FILES:,}.")
        return found

    def _enters(self, folder: str) -> bool:
        name = os.path.basename(folder)
        if name in NEVER_DEPLOYS or os.path.realpath(folder) in self._visited:
            return False
        is_hidden = name.startswith(".")
        if is_hidden or is_withheld(folder):
            self._note(folder, HIDDEN if is_hidden else OUTSIDE)
            return False
        return True

    def _readable(self, parent: str, names: list[str]) -> Iterator[str]:
        paths = (os.path.normpath(os.path.join(parent, name)) for name in sorted(names))
        for path in filter(self.is_candidate, paths):
            if not os.path.isfile(path):  # a pipe, or a broken link
                self._note(path, UNREADABLE)
            elif not _is_large_data(path):
                yield path

    def _note_error(self, error: OSError) -> None:
        self._note(error.filename, UNREADABLE)

    def _note(self, path: str, why: str) -> None:
        self._left_out.setdefault(why, []).append(os.path.normpath(path))


def _is_large_data(path: str) -> bool:
    if not path.endswith(".json") or os.path.getsize(path) <= LARGE_JSON_BYTES or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return not DEPLOYS.search(content)
