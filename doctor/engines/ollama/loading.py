"""Puts the model before the doctor's own server, whose store is its own too.

Weights are linked, never copied. `create` would stamp the time on the file behind a link, so until it has read their
headers, each is a sparse file that holds only its header.
"""

import hashlib
import os
import shutil
from pathlib import Path
from typing import Any

import msgspec

from doctor.engines.engine import Loaded, NotLoaded, PrivateServer
from doctor.engines.ollama.manifests import DEFAULT_HOST, WEIGHTS, Manifest
from doctor.engines.ollama.modelfile import Modelfile
from doctor.engines.ollama.models import TYPES
from doctor.engines.ollama.options import PRIVATE_STORE
from doctor.engines.ollama.recipes import Recipe, Stored
from doctor.models.gguf import read_gguf

CREATED = "llmdoctor"
CREATE_FIRST = "Run `ollama create`, and check the model by its name."


def load(server: PrivateServer, recipe: Recipe, is_insecure: bool) -> Loaded:
    name = put_in_store(server, recipe, is_insecure)
    if completes(server, name):
        server.call("/api/generate", {"model": name, "stream": False})  # with no prompt, it only loads
    else:
        server.call("/api/embed", {"model": name, "input": []})
    running: dict[str, Any] = next(iter(server.call("/api/ps", None)["models"]), {})
    return Loaded(name, running["size_vram"] / running["size"] if running.get("size") else None)


def put_in_store(server: PrivateServer, recipe: Recipe, is_insecure: bool = False) -> str:
    """Gives the name by which the server then knows the model."""
    store = _PrivateStore(server.folder / PRIVATE_STORE)
    base = _with_base(server, store, recipe.stored, is_insecure) if recipe.stored else None
    name = base if base and recipe.modelfile == Modelfile() else _created(server, store, recipe, base)
    store.link_weights()
    return name


def completes(server: PrivateServer, name: str) -> bool:
    """Tells a model that writes text from one that embeds it."""
    return "completion" in server.call("/api/show", {"model": name}).get("capabilities", ["completion"])


class _PrivateStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._weights: dict[str, Path] = {}  # by the blob that stands in for each

    def add_stored(self, stored: Stored) -> None:
        for layer in (stored.manifest.config, *(stored.manifest.layers or ())):
            source = stored.blobs.folder.absolute() / layer.file
            if layer.kind in WEIGHTS:
                self._add_header_only(layer.file, source)
            elif source.is_file():  # of any other, the server will complain in its own words
                shutil.copyfile(source, self._blob(layer.file))
        manifest = self._folder.joinpath("manifests", *stored.name.parts)
        manifest.parent.mkdir(parents=True, exist_ok=True)
        manifest.write_bytes(stored.manifest_bytes)

    def add_file(self, path: Path) -> str:
        """Adds a file, and gives the digest of its path. Ollama verifies one only as it is uploaded or pulled."""
        digest = hashlib.sha256(os.fsencode(path)).hexdigest()
        self._add_header_only(f"sha256-{digest}", path)
        return f"sha256:{digest}"

    def uses_all_weights(self, name: str) -> bool:
        path = self._folder.joinpath("manifests", DEFAULT_HOST, "library", name, "latest")
        manifest = msgspec.json.decode(path.read_bytes(), type=Manifest)
        return self._weights.keys() <= {layer.file for layer in manifest.of_kind(*WEIGHTS)}

    def link_weights(self) -> None:
        for blob, source in self._weights.items():
            self._blob(blob).unlink()
            self._blob(blob).symlink_to(source)

    def _add_header_only(self, blob: str, source: Path) -> None:
        size = source.stat().st_size
        with source.open("rb") as real, self._blob(blob).open("wb") as sparse:
            length = read_gguf(real, size, TYPES).length
            real.seek(0)
            sparse.write(real.read(length))
            sparse.truncate(size)
        self._weights[blob] = source

    def _blob(self, name: str) -> Path:
        return self._folder / "blobs" / name


def _with_base(server: PrivateServer, store: _PrivateStore, stored: Stored, is_insecure: bool) -> str:
    if stored.is_pulled:
        store.add_stored(stored)
        return str(stored.name)
    size = sum(layer.size for layer in stored.manifest.layers or ())
    if shutil.disk_usage(server.folder).free < size:
        summary = f"{stored.name} was not pulled, since {server.folder.parent} has no room for it"
        raise NotLoaded(summary, "Pull it with `ollama pull`, or point TMPDIR at a larger volume.")
    request = {"model": str(stored.name), "insecure": is_insecure or stored.name.scheme == "http", "stream": False}
    server.fetch("/api/pull", request)
    return str(stored.name)


def _created(server: PrivateServer, store: _PrivateStore, recipe: Recipe, base: str | None) -> str:
    modelfile = recipe.modelfile
    request: dict[str, Any] = {**modelfile.texts, "parameters": modelfile.parameters, "messages": modelfile.messages}
    if base:
        request["from"] = base
    else:
        request["files"] = {f"{number}.gguf": store.add_file(path) for number, path in enumerate(recipe.files)}
    if recipe.adapter:
        request["adapters"] = {"adapter.gguf": store.add_file(recipe.adapter)}
    server.call("/api/create", request | {"model": CREATED, "stream": False})
    if not store.uses_all_weights(CREATED):
        raise NotLoaded("Ollama rewrites these weights as it creates a model, so they were not loaded", CREATE_FIRST)
    return CREATED
