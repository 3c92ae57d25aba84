"""The JSON documents of an image, as the OCI image specification and Docker's formats write them."""

import hashlib
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from doctor.facts.base import MIB
from doctor.software.image.errors import BadImage
from doctor.target import ARCHITECTURES

T = TypeVar("T")
DIGEST = r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}"
Digest = Annotated[str, Meta(pattern=rf"\A({DIGEST})\Z")]  # it becomes a part of paths
LARGEST_DOCUMENT_BYTES = 8 * MIB


class System(Struct):
    os: str = "linux"
    architecture: str = "amd64"

    @property
    def arch(self) -> str:
        return ARCHITECTURES.get(self.architecture, self.architecture)


class Descriptor(Struct, rename="camel"):
    digest: Digest
    size: Annotated[int, Meta(ge=0)] = 0
    platform: System | None = None
    annotations: dict[str, str] | None = None


class Manifest(Struct):
    """An index, which has `manifests`, or one image's manifest, which has the other two."""

    manifests: list[Descriptor] | None = None
    config: Descriptor | None = None
    layers: list[Descriptor] | None = None


class Defaults(Struct, rename="pascal"):
    env: list[str] | None = None
    entrypoint: list[str] | None = None
    cmd: list[str] | None = None
    working_dir: str | None = None
    user: str | None = None

    @property
    def variables(self) -> dict[str, str]:
        return dict(setting.partition("=")[::2] for setting in self.env or ())


class Contents(Struct):
    diff_ids: list[Digest] | None = None  # of each layer, once it is decompressed


class Config(System, kw_only=True):
    rootfs: Contents
    defaults: Defaults | None = field(default=None, name="config")


def decoded(document: bytes, kind: type[T], what: str) -> T:
    if len(document) > LARGEST_DOCUMENT_BYTES:
        raise BadImage(f"{what} is larger than {LARGEST_DOCUMENT_BYTES // MIB} MiB.")
    try:
        return msgspec.json.decode(document, type=kind)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise BadImage(f"{what} is not that of a container image: {error}.") from error


def digest_of(content: bytes, algorithm: str = "sha256") -> str:
    return f"{algorithm}:{hashlib.new(algorithm, content).hexdigest()}"


def matches(content: bytes, digest: str) -> bool:
    return digest_of(content, digest.partition(":")[0]) == digest


class Verifier:
    """Hashes a stream as it passes."""

    def __init__(self, digest: str) -> None:
        self._digest, self._hash = digest, hashlib.new(digest.partition(":")[0])

    def update(self, chunk: bytes) -> None:
        self._hash.update(chunk)

    def require_match(self) -> None:
        if self._hash.hexdigest() != self._digest.partition(":")[2]:
            raise BadImage(f"the layer {self._digest[:19]} is damaged: it does not match its digest.")
