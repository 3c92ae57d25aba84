"""A Hub repository, read in byte ranges: no weights are downloaded, nothing is retried and nothing is cached."""

import contextlib
import functools
import io
import os
import re
from collections.abc import Collection, Iterator
from concurrent import futures
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

import httpx2
import msgspec
from huggingface_hub import get_token, hf_hub_url
from huggingface_hub.errors import HFValidationError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from doctor.facts import AccessKind, AccessProblem, Download, Fact
from doctor.observe.files import text_of
from doctor.observe.hub_settings import hub_settings
from doctor.observe.model.remote_file import LARGEST_READ_BYTES, RemoteFile
from doctor.observe.model.source import AccessError, Source
from doctor.target import Target
from doctor.threads import within
from doctor.web import http_client

# Two stalls in a row, the listing's and a file's, must still leave an answer within 15 s.
PATIENCE_SECONDS = 6.0
LOGIN_VARIABLES = re.compile(r"HF_(TOKEN|HOME|OIDC|ENDPOINT)\w*|HUGGING_FACE_HUB_TOKEN|XDG_CACHE_HOME|HOME")
BY_ERROR_CODE: dict[str, AccessKind] = {
    "GatedRepo": "gated",
    "RevisionNotFound": "no-revision",
    "RepoNotFound": "not-found",
}
BY_STATUS: dict[int, AccessKind] = {401: "not-found", 403: "forbidden", 404: "not-found", 451: "forbidden"}


class _File(Fact, frozen=True):
    rfilename: str
    size: int | None = None


class _Listing(Fact, frozen=True):
    sha: str | None = None
    gated: bool | str | None = None
    siblings: tuple[_File, ...] | None = None


class Hub:
    """The Hub and its cache, as a process in the target would reach them."""

    def __init__(self, target: Target) -> None:
        self._env, self._settings = target.env, hub_settings(target)
        self._client = http_client(target.env, PATIENCE_SECONDS)

    @property
    def cache(self) -> Path:
        return self._settings.cache

    def close(self) -> None:
        self._client.close()

    def open(self, repo: str, revision: str | None) -> Source:
        try:
            validate_repo_id(repo)
        except HFValidationError as error:
            detail = "an id is `name` or `owner/name`, in letters, digits, `-`, `_` and `.`"
            raise AccessError(AccessProblem("bad-id", repo, detail)) from error
        if self._settings.offline:
            return self.cached(repo, revision, AccessProblem("not-cached", repo, f"looked in {self._settings.cache}"))
        with self._as_access_problem(repo, revision):
            listing = within(PATIENCE_SECONDS, lambda: self._listing(repo, revision))
        sizes = {file.rfilename: file.size for file in listing.siblings or ()}
        source = HubSource(self, repo, revision, listing.sha or revision or "main", sizes)
        if listing.gated and "config.json" in sizes:
            self.fetch(source, "config.json", 0, 1)  # the listing is public, and a warm cache would hide a refusal
        return source

    def cached(self, repo: str, revision: str | None, otherwise: AccessProblem) -> Source:
        # The library's own look-up is for one named file, and which files there are is the question here.
        commit = text_of(self._cache_folder(repo) / "refs" / (revision or "main")) or revision or "main"
        source = Source(repo, self.snapshot_folder(repo, commit))
        if not source.names:
            raise AccessError(otherwise)
        source.kind, source.commit = "cache", commit
        source.hub_trouble = otherwise.detail if otherwise.kind == "unreachable" else None
        return source

    def snapshot_folder(self, repo: str, commit: str) -> Path:
        return self._cache_folder(repo) / "snapshots" / commit

    def fetch(self, source: "HubSource", name: str, start: int, length: int) -> tuple[bytes, int]:
        """Gives those bytes of a file, and the size of all of it."""
        url = hf_hub_url(source.id, name, revision=source.commit, endpoint=self._settings.endpoint)
        asked = {"Range": f"bytes={start}-{start + length - 1}", "Accept-Encoding": "identity"}
        with (
            self._as_access_problem(source.id, source.revision),
            self._client.stream("GET", url, headers=self._credentials | asked) as response,
        ):
            if response.status_code == 416:
                return b"", start
            if response.status_code == 404:
                raise FileNotFoundError(name)
            response.raise_for_status()
            return _range_of(response, start, length, source.sizes.get(name))

    def _cache_folder(self, repo: str) -> Path:
        return self._settings.cache / repo_folder_name(repo_id=repo, repo_type="model")

    def _listing(self, repo: str, revision: str | None) -> _Listing:
        at_revision = f"/revision/{quote(revision, safe='')}" if revision else ""
        url = f"{self._settings.endpoint}/api/models/{repo}{at_revision}"
        response = self._client.get(url, params={"blobs": True}, headers=self._credentials)
        return msgspec.json.decode(response.raise_for_status().content, type=_Listing)

    @functools.cached_property
    def _token(self) -> str:
        if not self._settings.sends_token:
            return ""
        names = filter(LOGIN_VARIABLES.fullmatch, {*self._env, *os.environ})
        stated = self._env.get("HF_TOKEN", "").strip() or self._env.get("HUGGING_FACE_HUB_TOKEN", "").strip()
        if not stated and all(self._env.get(name) == os.environ.get(name) for name in names):
            return get_token() or ""  # the same login as the doctor's, which only the library can renew
        return stated or text_of(self._settings.token_file)

    @property
    def _credentials(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._token}"} if self._token else {}

    @contextlib.contextmanager
    def _as_access_problem(self, repo: str, revision: str | None) -> Iterator[None]:
        try:
            yield
        except (AccessError, FileNotFoundError):
            raise
        except Exception as error:  # a proxy's page is no JSON, and a bad address or certificate has its own error
            kind, detail = self._classify(error)
            detail = (revision or "main") if kind == "no-revision" else detail
            raise AccessError(
                AccessProblem(kind, repo, detail, had_token=kind != "unreachable" and bool(self._token))
            ) from error

    def _classify(self, error: Exception) -> tuple[AccessKind, str]:
        endpoint = self._settings.endpoint
        if isinstance(error, UnicodeEncodeError) and not self._token.isascii():
            return "bad-token", "The token holds a character that no token has, perhaps from pasting it."
        if isinstance(error, httpx2.TimeoutException | futures.TimeoutError):
            return "unreachable", f"{endpoint} gave no answer in time"
        if not isinstance(error, httpx2.HTTPStatusError):
            return "unreachable", f"{endpoint} could not be read: {error}"
        status, headers = error.response.status_code, error.response.headers
        message = headers.get("X-Error-Message", "")
        detail = f"{endpoint} answered HTTP {status}" + (f": {message}" if message else "")
        if status == 401 and message.startswith("Invalid credentials"):
            return "bad-token", detail
        kind = BY_ERROR_CODE.get(headers.get("X-Error-Code", "")) or BY_STATUS.get(status, "unreachable")
        return kind, detail + (" (rate limited)" if status == 429 else "")


def _range_of(response: httpx2.Response, start: int, length: int, listed_size: int | None) -> tuple[bytes, int]:
    ranged = re.search(r"/(\d+)$", response.headers.get("Content-Range", ""))
    if not ranged and start > LARGEST_READ_BYTES:
        raise ConnectionError("the server does not serve byte ranges")
    skip, body = 0 if ranged else start, bytearray()
    for chunk in response.iter_bytes():
        body += chunk
        if len(body) > skip + length:  # a mirror that ignores the range would send all the weights
            break
    total = ranged[1] if ranged else response.headers.get("Content-Length", listed_size or len(body))
    return bytes(body[skip : skip + length]), int(total)


class HubSource(Source):
    """A cached file is read from the cache, because that copy is the one that will be loaded."""

    def __init__(self, hub: Hub, repo: str, revision: str | None, commit: str, sizes: dict[str, int | None]) -> None:
        super().__init__(repo, hub.snapshot_folder(repo, commit))
        self.kind, self.commit, self.revision, self.sizes = "hub", commit, revision, sizes
        self.names, self._hub = set(sizes), hub

    def open(self, name: str) -> BinaryIO:
        if self.is_local(name):
            return super().open(name)
        return io.BufferedReader(RemoteFile(functools.partial(self._hub.fetch, self, name)))

    def download(self, weights: dict[str, int], support: Collection[str]) -> Download | None:
        wanted = {name: self.sizes.get(name) or 0 for name in support} | weights
        absent = {name: size for name, size in wanted.items() if not self.is_local(name)}
        return Download(self.id, self.revision, tuple(sorted(absent)), sum(absent.values())) if absent else None
