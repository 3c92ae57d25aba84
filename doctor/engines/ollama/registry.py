"""A model in a registry, of which only the manifest, the small layers and the headers are fetched."""

import contextlib
import functools
import io
from collections.abc import Collection
from pathlib import Path
from typing import BinaryIO

import httpx2
import msgspec

from doctor.engines.ollama.manifests import SMALL_BYTES, Manifest, Name, problem
from doctor.facts.model import Download
from doctor.models.remote_file import RemoteFile, asking_for, range_of
from doctor.models.retrying import with_retries
from doctor.models.source import AccessError, ModelSource
from doctor.web import Allowance, NoReply, Reply, exchange, origin

MANIFEST_TYPE = "application/vnd.docker.distribution.manifest.v2+json"
SLOW_LINK_SECONDS = 60.0
PULL_FIRST = "Pull it with `ollama pull`, and run this again."


class RegistrySource(ModelSource):
    """A registry's blobs, which are read with no credentials."""

    def __init__(self, name: Name, client: httpx2.Client) -> None:
        super().__init__(str(name), Path(name.host))
        self.kind, self._name, self._client = "registry", name, client
        self._sizes: dict[str, int] = {}  # as the manifest lists them, by digest

    def manifest(self) -> bytes | None:
        reply = self._get(f"manifests/{self._name.tag}", {"Accept": MANIFEST_TYPE}, SMALL_BYTES, may_be_absent=True)
        if not reply.is_success:
            return None
        with contextlib.suppress(ValueError, RecursionError):  # the caller reports a malformed one
            manifest = msgspec.json.decode(reply.body, type=Manifest)
            layers = filter(None, (manifest.config, *(manifest.layers or ())))
            self._sizes = {layer.digest: layer.size for layer in layers if layer.size}
        return reply.body

    def is_local(self, name: str) -> bool:
        return False

    def has(self, name: str) -> bool:
        return True

    def open(self, name: str) -> BinaryIO:
        return io.BufferedReader(RemoteFile(functools.partial(self._fetch, name)))

    def download(self, weights: dict[str, int], support: Collection[str]) -> Download:
        return Download(self.id, None, tuple(weights), sum(weights.values()))

    def _fetch(self, blob: str, start: int, length: int) -> tuple[bytes, int]:
        digest = blob.replace("-", ":")
        reply = self._get(f"blobs/{digest}", *asking_for(start, length))
        try:
            return range_of(reply, start, length, self._sizes.get(digest))
        except NoReply as error:
            raise self._unreachable(f"{origin(error.url)}: {error}") from error

    def _get(self, path: str, headers: dict[str, str], max_bytes: int, may_be_absent: bool = False) -> Reply:
        name = self._name
        url = f"{name.scheme}://{name.host}/v2/{name.namespace}/{name.model}/{path}"

        def ask(seconds: float) -> Reply:
            request = self._client.build_request("GET", url, headers=headers)
            return exchange(self._client, request, Allowance(seconds, max_bytes, SLOW_LINK_SECONDS))

        try:
            reply = with_retries(ask)
        except NoReply as error:
            raise self._unreachable(f"{origin(error.url)}: {error}") from error
        except httpx2.InvalidURL as error:
            raise problem("bad-id", name, f"{name} names no valid host", fix="Correct the name.") from error
        # A proxy's own page proves nothing, so only a registry's JSON says that a model is absent.
        is_absent = may_be_absent and reply.status == 404 and reply.body.lstrip().startswith(b"{")
        if not (reply.is_success or is_absent):
            raise self._unreachable(f"{origin(reply.url)} answered with status {reply.status}.")
        return reply

    def _unreachable(self, detail: str) -> AccessError:
        summary = f"{self._name} is not in Ollama's store, and its registry could not be asked"
        return problem("unreachable", self._name, summary, detail, fix=f"Check the network and the proxy. {PULL_FIRST}")
