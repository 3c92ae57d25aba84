"""The known messages: those in doctor/data/signatures.toml, joined with each engine's own."""

import functools
from collections.abc import Iterable, Mapping
from typing import Literal, TypeVar

import msgspec
from msgspec.structs import replace

from doctor.data import table
from doctor.engines.registry import installed_engines
from doctor.facts import Fact

Milestone = Literal["loading", "ready", "served", "stopping"]


class _Known(Fact, frozen=True, kw_only=True, forbid_unknown_fields=True):
    id: str
    match: tuple[str, ...]
    says: str
    unless: str | None = None
    fatal: bool = False
    before: str | None = None  # an engine's entry ranks just above this one, or else above all
    engine: str | None = None  # whose file it came from


class Signature(_Known, frozen=True, kw_only=True):
    """A message that proves its cause."""

    cause: str
    fix: str
    follows: tuple[str, ...] = ()


class Certainty(Fact, frozen=True, forbid_unknown_fields=True):
    """What a symptom proves from some release of its engine on."""

    since: str
    cause: str
    says: str
    fix: str


class Symptom(_Known, frozen=True, kw_only=True):
    """A message that several causes lead to."""

    suspects: tuple[str, ...]
    outer: bool = False
    proves: Certainty | None = None


class Suspect(Fact, frozen=True, forbid_unknown_fields=True):
    says: str
    fix: str


class Knowledge(Fact, frozen=True, forbid_unknown_fields=True):
    signature: tuple[Signature, ...]
    symptom: tuple[Symptom, ...]
    suspect: dict[str, Suspect]
    milestone: dict[Milestone, tuple[str, ...]]


class EngineLogs(Fact, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """An engine's logs.toml. Its strings are regular expressions, but for `setting_names`."""

    mentions: str  # shows that a log is this engine's
    lends_kernels: bool = False  # so other engines' logs mention it too
    version: str = "(?!)"  # with the version as its first group
    signs_of_release: dict[str, str] = {}  # a release: what only it and later ones print
    before_model: str = "(?!)"  # what precedes the model's name, where no flag does
    image: str = "(?!)"  # its images, without a tag
    setting_names: dict[str, tuple[str, ...]] = {}  # what it calls a setting, beside its flags
    wordings: dict[str, tuple[str, ...]] = {}  # further `match` patterns, by the id of a shared entry
    milestone: dict[Milestone, tuple[str, ...]] = {}
    signature: tuple[Signature, ...] = ()
    symptom: tuple[Symptom, ...] = ()


Entry = TypeVar("Entry", Signature, Symptom)


@functools.cache
def engine_logs() -> Mapping[str, EngineLogs]:
    files = {name: engine.logs for name, engine in installed_engines().items() if engine.logs}
    return {name: msgspec.toml.decode(file.read_bytes(), type=EngineLogs) for name, file in files.items()}


@functools.cache
def knowledge() -> Knowledge:
    known = table("signatures", Knowledge)
    for engine, logs in engine_logs().items():
        if strays := logs.wordings.keys() - {each.id for each in known.signature} - {each.id for each in known.symptom}:
            raise KeyError(f"{engine}'s logs add wordings to {strays.pop()}, which is no entry")
        known = replace(
            known,
            signature=_joined(known.signature, logs.signature, logs, engine),
            symptom=_joined(known.symptom, logs.symptom, logs, engine),
            milestone={name: (*shared, *logs.milestone.get(name, ())) for name, shared in known.milestone.items()},
        )
    return known


def _joined(shared: Iterable[Entry], own: Iterable[Entry], logs: EngineLogs, engine: str) -> tuple[Entry, ...]:
    entries: list[Entry] = []
    for entry in shared:
        entries.append(replace(entry, match=entry.match + logs.wordings.get(entry.id, ())))
    for entry in own:
        place = [each.id for each in entries].index(entry.before) if entry.before else 0
        entries.insert(place, replace(entry, engine=engine))
    return tuple(entries)
