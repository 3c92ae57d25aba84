"""Images, their layers and their documents, kept by digest. An image's files are hard links into its layers."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from doctor.cache import IMAGES, Lease, Store, mark_used
from doctor.facts.base import MIB, size
from doctor.progress import Progress
from doctor.software.image.documents import digest_of, matches
from doctor.software.image.errors import Unavailable
from doctor.software.image.source import Build, ImageSource, Layer
from doctor.threads import in_parallel

PARALLEL_DOWNLOADS = 3
DOCUMENTS_LIMIT_BYTES = 64 * MIB
ROOM_PER_STORED_BYTE = 4  # a layer grows about threefold, beside its download
WAITING = "waiting for another run, which is unpacking the same image"


class Cache:
    def __init__(self, env: Mapping[str, str]) -> None:
        self._store, self._limit_bytes = Store(IMAGES.folder(env)), IMAGES.limit_bytes(env)

    def document(self, digest: str, fetch: Callable[[], bytes]) -> bytes:
        folder = self._store.folder / "documents"
        path = folder / _as_name(digest)
        with contextlib.suppress(OSError):
            if matches(kept := path.read_bytes(), digest):
                mark_used(path)
                return kept
        document = fetch()
        with contextlib.suppress(OSError):  # a cache that cannot be written is reported with the layers
            folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # an image may be private
            folder.mkdir(exist_ok=True)
            Store(folder).trim(DOCUMENTS_LIMIT_BYTES)
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
                file.write(document)
            os.replace(file.name, path)
        return document

    def root_of(self, build: Build, source: ImageSource, label: str, progress: Progress) -> Lease:
        """Gives the image's files. They are filed by their contents, so any tag, registry or archive shares them."""
        name = _as_name(digest_of(" ".join(layer.diff_id for layer in build.layers).encode()))
        try:
            lease = self._store.lease(name)
            if not lease.path.is_dir():
                self._add(lease, _Pull(self._store, build, source, progress), label, progress)
        except OSError as error:
            stored = size(sum(layer.size for layer in build.layers))
            raise Unavailable(
                f"Its layers of {stored} cannot be unpacked in {self._store.folder}: {error.strerror or error}.",
                f"Free some disk, or set XDG_CACHE_HOME to a folder with room for {ROOM_PER_STORED_BYTE} times the"
                " layers. `llmdoctor cache` shows what is kept.",
            ) from error
        return lease

    def _add(self, image: Lease, pull: "_Pull", label: str, progress: Progress) -> None:
        try:
            self._store.fill(image, pull.assemble, label, pull.layer_names, lambda: progress.step(WAITING))
        finally:
            with contextlib.suppress(OSError):
                self._store.trim(self._limit_bytes)
            pull.release()


class _Pull:
    """Brings the layers that the cache lacks, and puts an image together from all of them."""

    def __init__(self, store: Store, build: Build, source: ImageSource, progress: Progress) -> None:
        from doctor.software.image.extraction import Budget  # which a cached image does not need

        self._store, self._build, self._source, self._progress = store, build, source, progress
        self._layers = {layer.diff_id: layer for layer in build.layers}
        self._leases = {diff_id: store.lease(f"layer-{_as_name(diff_id)}") for diff_id in self._layers}
        self._missing = [layer for layer in self._layers.values() if not self._folder(layer).is_dir()]
        self._done_bytes = dict.fromkeys(self._missing, 0)
        self._budget = Budget(store.folder)

    @property
    def layer_names(self) -> list[str]:
        return [lease.path.name for lease in self._leases.values()]

    def release(self) -> None:
        """Lets go of the whole layers. A thread may still be writing another, whose lease then ends with it."""
        for lease in self._leases.values():
            if lease.path.is_dir():
                lease.release()

    def assemble(self, root: Path) -> None:
        from doctor.software.image.unpacking import Unpacker

        self._missing = [layer for layer in self._missing if not self._folder(layer).is_dir()]
        stored = sum(layer.size for layer in self._missing)
        if self._source.is_remote and stored and not self._progress.allows_download(stored):
            raise Unavailable(f"The download of {size(stored)} was declined.", "Pass --yes.")
        self._make_room(stored)
        self._progress.step("downloading the image" if self._source.is_remote and stored else "unpacking the image")
        if self._source.is_remote:
            in_parallel(self._fetch, self._missing, PARALLEL_DOWNLOADS)
        else:  # an archive has one file position
            for layer in self._missing:
                self._fetch(layer)
        unpacker = Unpacker(root)
        for layer in self._build.layers:
            unpacker.apply(self._folder(layer), layer.diff_id)
        unpacker.confine_links()

    def _folder(self, layer: Layer) -> Path:
        return self._leases[layer.diff_id].path

    def _make_room(self, stored: int) -> None:
        from doctor.software.image.extraction import missing_room, require_room

        if lacking := missing_room(self._store.folder, ROOM_PER_STORED_BYTE * stored):
            self._store.trim(max(sum(entry.record.bytes for entry in self._store.entries()) - lacking, 0))
        require_room(self._store.folder, stored)

    def _fetch(self, layer: Layer) -> None:
        self._store.fill(self._leases[layer.diff_id], lambda folder: self._extract(layer, folder))
        self._advance(layer, layer.size - self._done_bytes[layer])

    def _extract(self, layer: Layer, folder: Path) -> None:
        from doctor.software.image.extraction import extract

        (downloads := folder / "download").mkdir()
        self._source.download(layer, downloads, lambda count: self._advance(layer, count))
        with self._source.open_layer(layer, downloads) as stored:
            extract(stored, layer.diff_id, folder, self._budget)
        shutil.rmtree(downloads)

    def _advance(self, layer: Layer, count: int) -> None:
        self._done_bytes[layer] += count
        done = sum(self._done_bytes[each] for each in self._missing)
        self._progress.transferred(done, sum(each.size for each in self._missing))


def _as_name(digest: str) -> str:
    return digest.replace(":", "-")
