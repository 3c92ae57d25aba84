"""Keeps and finishes the partial files of a download. huggingface-hub itself starts each file afresh."""

import contextlib
import hashlib
import os
import re
from pathlib import Path
from urllib.parse import urlsplit

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
from huggingface_hub.file_download import http_get, repo_folder_name
from huggingface_hub.utils import WeakFileLock, build_hf_headers  # type: ignore[attr-defined]

SHA256 = re.compile(r"[0-9a-f]{64}")
BLOCK_BYTES = 1 << 22


class PartialFiles:
    """One repository's partial downloads. Only files named by their hash are resumed, and that hash is checked."""

    def __init__(self, repo: str, revision: str | None) -> None:
        self._repo, self._revision = repo, revision
        cache, folder = Path(constants.HF_HUB_CACHE), repo_folder_name(repo_id=repo, repo_type="model")
        self._blobs, self._locks = cache / folder / "blobs", cache / ".locks" / folder
        self._is_resuming = any(self._blobs.glob("*.incomplete"))

    def keep(self) -> None:
        """Gives each a second name, since huggingface-hub deletes its own when a download fails."""
        for partial in self._blobs.glob("*.incomplete"):
            if SHA256.fullmatch(etag := partial.name.partition(".")[0]):
                with contextlib.suppress(OSError):  # it has one already
                    os.link(partial, self._kept(etag))

    def tidy(self) -> None:
        """Removes the second names of the files that are whole."""
        for kept in self._blobs.glob("*.kept.incomplete"):
            if (self._blobs / kept.name.partition(".")[0]).exists():
                kept.unlink(missing_ok=True)

    def finish(self, name: str) -> None:
        """Fetches the rest of a file that an earlier run began, and leaves it where huggingface-hub will find it."""
        if not self._is_resuming:
            return
        url = hf_hub_url(self._repo, name, revision=self._revision)
        remote = get_hf_file_metadata(url)
        etag = remote.etag or ""
        if not (SHA256.fullmatch(etag) and self._partials(etag)):
            return
        self._locks.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(self._locks / f"{etag}.lock"):  # which a download that is still running holds
            partials, blob = self._partials(etag), self._blobs / etag
            if partials and not blob.exists():
                longest = max(partials, key=os.path.getsize)
                headers = build_hf_headers() if urlsplit(remote.location).netloc == urlsplit(url).netloc else {}
                _append_the_rest(longest, remote.location, headers, remote.size or 0)
                if _sha256(longest) == etag:
                    longest.replace(blob)
            for partial in self._partials(etag):
                partial.unlink(missing_ok=True)

    def _kept(self, etag: str) -> Path:
        return self._blobs / f"{etag}.kept.incomplete"

    def _partials(self, etag: str) -> list[Path]:
        return list(self._blobs.glob(f"{etag}*.incomplete"))


def _append_the_rest(partial: Path, url: str, headers: dict[str, str], size: int) -> None:
    if 0 < (length := partial.stat().st_size) < size:
        with partial.open("ab") as file:
            http_get(url, file, resume_size=length, headers=headers, expected_size=size)


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()
