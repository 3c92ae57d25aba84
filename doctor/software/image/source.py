"""What a registry, a layout and an archive have in common: a manifest that leads to a config and to layers."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from doctor.software.image.documents import Config, Defaults, Descriptor, Manifest, decoded, matches
from doctor.software.image.errors import BadImage

MAX_NESTED_INDEXES = 4
MAX_LAYERS = 1000


@dataclass(frozen=True)
class Layer:
    name: str  # by which its source finds it
    size: int  # as it is stored
    diff_id: str


@dataclass(frozen=True)
class Build:
    """The image for one platform."""

    id: str  # the digest of its config, which is what Docker calls its id
    config: Config
    layers: tuple[Layer, ...]
    architectures: tuple[str, ...] = ()  # all that its index offers

    def __post_init__(self) -> None:
        if len(self.layers) > MAX_LAYERS:
            raise BadImage(f"it has more than {MAX_LAYERS:,} layers.")

    @property
    def defaults(self) -> Defaults:
        return self.config.defaults or Defaults()


class ImageSource(contextlib.ExitStack, ABC):
    """A place that holds an image. Use it in a `with` block, whose end closes its files and connections."""

    is_remote = False

    @abstractmethod
    def top_manifest(self) -> Manifest:
        """Gives what the reference names at this moment."""

    @abstractmethod
    def document(self, digest: str, is_manifest: bool) -> bytes:
        """Gives a manifest or a config, which the caller verifies."""

    @abstractmethod
    def open_layer(self, layer: Layer, downloads: Path) -> IO[bytes]:
        """Opens a layer as it is stored, after `download`."""

    def download(self, layer: Layer, downloads: Path, arrived: Callable[[int], None]) -> None:
        """Brings a remote layer into that folder."""

    def build_for(self, arch: str) -> Build:
        """Gives the build for that architecture, or else another, which the checks will refuse."""
        manifest = self.top_manifest()
        offered: tuple[str, ...] = ()
        for _ in range(MAX_NESTED_INDEXES):
            if manifest.manifests is None:
                break
            entry, offered = _chosen(manifest.manifests, arch)
            manifest = decoded(self._verified(entry.digest, is_manifest=True), Manifest, "its manifest")
        if manifest.config is None:
            raise BadImage("its manifest names no config, so it is no container image of a current format.")
        config = decoded(self._verified(manifest.config.digest, is_manifest=False), Config, "its config")
        stored = [(layer.digest, layer.size) for layer in manifest.layers or ()]
        return Build(manifest.config.digest, config, layers_of(stored, config), offered)

    def _verified(self, digest: str, is_manifest: bool) -> bytes:
        document = self.document(digest, is_manifest)
        if not matches(document, digest):
            raise BadImage(f"the document {digest[:19]} is damaged or too large: it does not match its digest.")
        return document


def layers_of(stored: list[tuple[str, int]], config: Config) -> tuple[Layer, ...]:
    diff_ids = config.rootfs.diff_ids or []
    if len(diff_ids) != len(stored):
        raise BadImage(f"its manifest lists {len(stored)} layers, and its config {len(diff_ids)}.")
    return tuple(Layer(name, size, diff_id) for (name, size), diff_id in zip(stored, diff_ids, strict=True))


def _chosen(entries: list[Descriptor], arch: str) -> tuple[Descriptor, tuple[str, ...]]:
    """Picks an index's entry, and lists its architectures. Signatures stand there too, under the system "unknown"."""
    for_linux = [entry for entry in entries if entry.platform is None or entry.platform.os == "linux"]
    if not for_linux:
        raise BadImage("its index lists no image for Linux.")
    by_arch = {entry.platform.arch: entry for entry in reversed(for_linux) if entry.platform}
    return by_arch.get(arch, for_linux[0]), tuple(sorted(by_arch))
