"""A model's name and its manifest, as types/model/name.go and manifest/manifest.go of 0.24 have them."""

import re
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from doctor.facts.model import AccessKind, AccessProblem
from doctor.models.source import AccessError

DEFAULT_HOST = "registry.ollama.ai"
NAME = re.compile(
    r"(?:(?:(?:(?P<scheme>https?)://)?(?P<host>\w[\w.:-]{0,349})/)?(?P<namespace>\w[\w-]{0,79})/)?"
    r"(?P<model>\w[\w.-]{0,79})(?::(?P<tag>\w[\w.-]{0,79}))?",
    re.A,
)
MEDIA_TYPE = "application/vnd.ollama.image."
WEIGHTS = ("model", "projector", "adapter")  # the kinds of layer that are GGUF files
SMALL_BYTES = 4 << 20  # no manifest, and no layer of another kind, is longer


class Name(NamedTuple):
    scheme: str
    host: str
    namespace: str
    model: str
    tag: str

    @property
    def parts(self) -> tuple[str, str, str, str]:
        """Gives the path of its manifest in a store."""
        return self.host, self.namespace, self.model, self.tag

    @property
    def is_in_cloud(self) -> bool:
        return self.tag == "cloud" or self.tag.endswith("-cloud")

    def __str__(self) -> str:
        owners = [self.host, self.namespace] if self.host != DEFAULT_HOST else [self.namespace]
        return "/".join([*(owners if owners != ["library"] else ()), f"{self.model}:{self.tag}"])


def parse_name(text: str) -> Name | None:
    found = NAME.fullmatch(text)
    if found is None:
        return None
    scheme, host, namespace, model, tag = found.groups()
    return Name(scheme or "https", host or DEFAULT_HOST, namespace or "library", model, tag or "latest")


class Layer(Struct, frozen=True, rename="camel"):
    media_type: str
    digest: Annotated[str, Meta(pattern=r"^sha256[:-][0-9a-fA-F]{64}\Z")]
    size: int = 0

    @property
    def kind(self) -> str:
        return self.media_type.removeprefix(MEDIA_TYPE)

    @property
    def file(self) -> str:
        return self.digest.replace(":", "-")


class Manifest(Struct, frozen=True):
    config: Layer
    layers: tuple[Layer, ...] | None = None

    def of_kind(self, *kinds: str) -> list[Layer]:
        return [layer for layer in self.layers or () if layer.kind in kinds]


def problem(kind: AccessKind, model: object, summary: str, detail: str = "", *, fix: str) -> AccessError:
    return AccessError(AccessProblem(kind, str(model), detail, summary=summary, fix=fix))
