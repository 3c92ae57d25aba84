"""Images in files: an OCI layout, and the archive that `docker save` writes."""

import os
import tarfile
import zlib
from pathlib import Path
from typing import IO, TypeVar

from msgspec import Struct

from doctor.software.image.documents import LARGEST_DOCUMENT_BYTES, Config, Descriptor, Manifest, decoded, digest_of
from doctor.software.image.errors import BadImage
from doctor.software.image.source import Build, ImageSource, Layer, layers_of

T = TypeVar("T")
NAME_KEYS = ("org.opencontainers.image.ref.name", "io.containerd.image.name")
ARCHIVE_ERRORS = (tarfile.TarError, EOFError, zlib.error, RecursionError)
MAX_ARCHIVE_MEMBERS = 20_000


class _Member(tarfile.TarInfo):
    """A tar member whose header is bounded, since tarfile would read one of any length into memory."""

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        if not self.isreg() and self.size > LARGEST_DOCUMENT_BYTES // 1024:
            raise tarfile.ReadError("a header is too long")
        return super()._proc_member(archive)  # type: ignore[misc, no-any-return]


class OciLayout(ImageSource):
    """A folder, or a tar file of one. `place` is its path, and perhaps a colon and the name of one image in it."""

    def __init__(self, place: str) -> None:
        super().__init__()
        self._path, self._name = _path_and_name(os.path.expanduser(place))
        self._archive: tarfile.TarFile | None = None

    def top_manifest(self) -> Manifest:
        entries = decoded(self._read("index.json"), Manifest, "index.json").manifests or []
        return Manifest(manifests=self._named([(_names_of(entry), entry) for entry in entries]))

    def document(self, digest: str, is_manifest: bool) -> bytes:
        return self._read(_blob(digest))

    def open_layer(self, layer: Layer, downloads: Path) -> IO[bytes]:
        return self._open(_blob(layer.name))

    def _named(self, entries: list[tuple[list[str], T]]) -> list[T]:
        known = ", ".join(dict.fromkeys(names[0] for names, _ in entries if names))
        if self._name:
            entries = [(names, entry) for names, entry in entries if self._name in names]
        if not entries:
            raise BadImage(f"{self._path} holds no image{f' called {self._name}. It has {known}' if known else ''}.")
        if not self._name and len({tuple(names) for names, _ in entries}) > 1:
            raise BadImage(f"{self._path} holds several images: {known}. Name one after the path and a colon.")
        return [entry for _, entry in entries]

    def _read(self, name: str) -> bytes:
        with self._open(name) as file:
            try:
                return file.read(LARGEST_DOCUMENT_BYTES + 1)
            except ARCHIVE_ERRORS as error:
                raise BadImage(f"{self._path} is not a whole tar file.") from error

    def _open(self, name: str) -> IO[bytes]:
        try:
            if not os.path.isdir(self._path):
                file = self._tar().extractfile(name)
            else:
                file = open(Path(self._path, name), "rb") if Path(self._path, name).is_file() else None  # noqa: SIM115
        except KeyError:
            file = None
        except ARCHIVE_ERRORS as error:
            raise BadImage(f"{self._path} is not a whole tar file.") from error
        except OSError as error:
            raise BadImage(f"{self._path} cannot be read: {error.strerror or error}.") from error
        if file is None:
            raise BadImage(f"{self._path} has no {name}, so it is not a whole image of that format.")
        return file

    def _tar(self) -> tarfile.TarFile:
        if self._archive is None:
            self._archive = self.enter_context(tarfile.open(self._path, tarinfo=_Member))  # noqa: SIM115
            if any(number > MAX_ARCHIVE_MEMBERS for number, _ in enumerate(self._archive)):
                raise BadImage(f"{self._path} holds too many files for a saved image. Use `docker save`, not `export`.")
        return self._archive


class _Saved(Struct, rename="pascal"):
    config: str
    layers: list[str]
    repo_tags: list[str] | None = None


class DockerArchive(OciLayout):
    """An archive from `docker save`. Its manifest names files, where a layout's names digests."""

    def build_for(self, arch: str) -> Build:
        listed = decoded(self._read("manifest.json"), list[_Saved], "manifest.json")
        saved = self._named([(each.repo_tags or [each.config], each) for each in listed])[0]
        document = self._read(saved.config)
        config = decoded(document, Config, "its config")
        return Build(digest_of(document), config, layers_of([(n, self._size(n)) for n in saved.layers], config))

    def open_layer(self, layer: Layer, downloads: Path) -> IO[bytes]:
        return self._open(layer.name)

    def _size(self, name: str) -> int:
        with self._open(name) as file:
            return file.seek(0, os.SEEK_END)


def _path_and_name(place: str) -> tuple[str, str]:
    path, _, name = (place, "", "") if os.path.exists(place) else place.partition(":")
    if not os.path.exists(path):
        raise BadImage(f"{path or 'the path'} does not exist.")
    return path, name


def _names_of(entry: Descriptor) -> list[str]:
    return [name for key in NAME_KEYS if (name := (entry.annotations or {}).get(key))]


def _blob(digest: str) -> str:
    return f"blobs/{digest.replace(':', '/')}"
