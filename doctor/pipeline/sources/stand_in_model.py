"""Gives --model-id to the servers whose own model cannot be read. It stands in for one model, and never for two."""

from collections.abc import Callable, Hashable, Sequence

from msgspec.structs import replace

from doctor.facts import Request
from doctor.facts.model import Model
from doctor.workloads.deploy_file import Server

NOT_NEEDED = "--model-id did not replace {}."
AMBIGUOUS = "--model-id stands in for one model, and {} are out of sight. Check each file by itself."
# Any other problem is the Hub's answer about that very model, which no other can fix.
OUT_OF_SIGHT = ("out-of-sight", "no-path", "unreachable", "not-cached")


def stand_in_refusals(
    servers: Sequence[Server], requests: Sequence[Request], model_of: Callable[[Request], Model | None]
) -> list[str | None]:
    """Says for each server why --model-id does not replace its model, or None where it does.

    `requests` are those of the servers as their files have them.
    """
    unread = [_unread_model(server, request, model_of) for server, request in zip(servers, requests, strict=True)]
    distinct = len(set(unread) - {None})
    ambiguous = AMBIGUOUS.format(distinct) if distinct > 1 else None
    pairs = zip(unread, requests, strict=True)
    return [ambiguous if place else NOT_NEEDED.format(request.model_id) for place, request in pairs]


def with_note(request: Request, note: str | None) -> Request:
    definition = request.definition
    if not note or definition is None or definition.unjudged_because:
        return request
    return replace(request, definition=replace(definition, not_checked=(*definition.not_checked, note)))


def _unread_model(server: Server, request: Request, model_of: Callable[[Request], Model | None]) -> Hashable | None:
    """Identifies a model that cannot be read. One path on two volumes is two models."""
    if request.definition and request.definition.unjudged_because:
        return None
    model = model_of(request)
    if model and not (model.access and model.access.kind in OUT_OF_SIGHT):
        return None
    path, container = request.model_id or "", request.container
    volumes = container.volumes.items() if container else ()
    holders = tuple(source for inside, source in volumes if f"{path}/".startswith(f"{inside.rstrip('/')}/"))
    return path or server.definition.source, holders
