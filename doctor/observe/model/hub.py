"""A Hub repository, read in byte ranges: no weights are downloaded, nothing is retried and nothing is cached."""

import contextlib
import io
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from huggingface_hub import HfApi, constants, errors, get_token, hf_hub_url
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    get_session,
    hf_raise_for_status,
    validate_repo_id,
)

from doctor.facts import AccessKind, AccessProblem, Download
from doctor.observe.files import text_of
from doctor.observe.machine.host import hub_cache
from doctor.observe.model.source import AccessError, Source
from doctor.threads import within

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

# Two stalls in a row, the listing's and a file's, must still leave an answer within 15 s.
PATIENCE_SECONDS = 6.0
FIRST_READ_BYTES = 256 << 10
LARGEST_READ_BYTES = 8 << 20


def open_repository(repo: str, revision: str | None) -> Source:
    try:
        validate_repo_id(repo)
    except errors.HFValidationError as error:
        detail = "an id is `name` or `owner/name`, in letters, digits, `-`, `_` and `.`"
        raise AccessError(AccessProblem("bad-id", repo, detail)) from error
    if constants.HF_HUB_OFFLINE:
        return cached_repository(repo, revision, AccessProblem("not-cached", repo, f"looked in {hub_cache()}"))
    with _as_access_problem(repo, revision):
        info = within(
            PATIENCE_SECONDS,
            lambda: HfApi().model_info(repo, revision=revision, files_metadata=True, timeout=PATIENCE_SECONDS),
        )
        sizes = {file.rfilename: file.size for file in info.siblings or []}
        return HubSource(repo, revision, info.sha or revision or "main", sizes, gated=bool(info.gated))


def cached_repository(repo: str, revision: str | None, otherwise: AccessProblem) -> Source:
    commit = text_of(_cache_folder(repo) / "refs" / (revision or "main")) or revision or "main"
    source = Source(repo, _cache_folder(repo) / "snapshots" / commit)
    if not source.names:
        raise AccessError(otherwise)
    source.kind, source.commit = "cache", commit
    source.hub_trouble = otherwise.detail if otherwise.kind == "unreachable" else None
    return source


def _cache_folder(repo: str) -> Path:
    return hub_cache() / f"models--{repo.replace('/', '--')}"


class HubSource(Source):
    """A cached file is read from the cache, because that copy is the one that will be loaded."""

    def __init__(self, repo: str, revision: str | None, commit: str, sizes: dict[str, int | None], gated: bool) -> None:
        super().__init__(repo, _cache_folder(repo) / "snapshots" / commit)
        self.kind, self.commit, self.revision, self.sizes = "hub", commit, revision, sizes
        self.names = set(sizes)
        if gated and "config.json" in sizes:
            self.fetch("config.json", 0, 1)  # the listing is public, and a warm cache would hide a refusal

    def open(self, name: str) -> BinaryIO:
        return super().open(name) if self.is_local(name) else io.BufferedReader(RemoteFile(self, name))

    def download(self, weights: dict[str, int], support: Collection[str]) -> Download | None:
        wanted = {name: self.sizes.get(name) or 0 for name in support} | weights
        absent = {name: size for name, size in wanted.items() if not self.is_local(name)}
        return Download(self.id, self.revision, tuple(sorted(absent)), sum(absent.values())) if absent else None

    def fetch(self, name: str, start: int, length: int) -> tuple[bytes, int]:
        """The bytes, and the size of the whole file."""
        url = hf_hub_url(self.id, name, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{start + length - 1}", "Accept-Encoding": "identity"}
        with _as_access_problem(self.id, self.revision), _streamed(url, headers) as (response, chunks):
            if response.status_code == 416:
                return b"", start
            if response.status_code == 404:
                raise FileNotFoundError(name)
            hf_raise_for_status(response)
            ranged = re.search(r"/(\d+)$", response.headers.get("Content-Range", ""))
            if not ranged and start > LARGEST_READ_BYTES:
                raise ConnectionError("the server does not serve byte ranges")
            skip, body = 0 if ranged else start, bytearray()
            for chunk in chunks:
                body += chunk
                if len(body) > skip + length:  # a mirror that ignores the range would send all the weights
                    break
            total = ranged[1] if ranged else response.headers.get("Content-Length", self.sizes.get(name) or len(body))
            return bytes(body[skip : skip + length]), int(total)


@contextlib.contextmanager
def _streamed(url: str, headers: dict[str, str]) -> Iterator[tuple[Any, Iterator[bytes]]]:
    """huggingface-hub's session is from requests before 1.0, which transformers 4 pins, and from httpx since."""
    session: Any = get_session()
    if callable(session.stream):
        with session.stream("GET", url, headers=headers, timeout=PATIENCE_SECONDS) as response:
            if response.status_code >= 400:
                response.read()
            yield response, response.iter_bytes()
    else:
        with session.get(url, headers=headers, timeout=PATIENCE_SECONDS, stream=True) as response:
            yield response, response.iter_content(1 << 16)


class RemoteFile(io.RawIOBase):
    """Reads ahead in growing steps, so that a long header takes few round trips."""

    def __init__(self, source: HubSource, name: str) -> None:
        self._source, self._name, self._step = source, name, FIRST_READ_BYTES
        self._window, self._size = source.fetch(name, 0, self._step)
        self._start = self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("cannot seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        if self._position >= self._size:
            return 0
        if not self._start <= self._position < self._start + len(self._window):
            if self._position == self._start + len(self._window):
                self._step = min(self._step * 4, LARGEST_READ_BYTES)
            self._window, _ = self._source.fetch(self._name, self._position, max(self._step, len(view)))
            self._start = self._position
        piece = self._window[self._position - self._start :][: len(view)]
        view[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)


@contextlib.contextmanager
def _as_access_problem(repo: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except (AccessError, FileNotFoundError):
        raise
    except Exception as error:  # each HTTP library has its own family, and a proxy's page is no JSON
        kind, detail = _classify(error, revision)
        raise AccessError(AccessProblem(kind, repo, detail, had_token=get_token() is not None)) from error


def _classify(error: Exception, revision: str | None) -> tuple[AccessKind, str]:
    if isinstance(error, UnicodeEncodeError) and not (get_token() or "").isascii():
        return "bad-token", "The token holds a character that no token has, perhaps from pasting it."
    if not isinstance(error, errors.HfHubHTTPError):
        reason = "gave no answer in time" if "time" in type(error).__name__.lower() else f"could not be read: {error}"
        return "unreachable", f"{constants.ENDPOINT} {reason}"
    status = error.response.status_code
    detail = f"{constants.ENDPOINT} answered HTTP {status}" + (f": {m}" if (m := error.server_message) else "")
    if isinstance(error, errors.GatedRepoError):  # a kind of RepositoryNotFoundError, so it comes first
        return "gated", detail
    if isinstance(error, errors.RevisionNotFoundError):
        return "no-revision", revision or "main"
    if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        return "not-found", detail
    kinds: dict[int, AccessKind] = {401: "bad-token", 403: "forbidden", 451: "forbidden"}
    return kinds.get(status, "unreachable"), detail + (" (rate limited)" if status == 429 else "")
