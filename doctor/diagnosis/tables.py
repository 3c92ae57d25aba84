"""The known messages: those in doctor/data/signatures.toml, joined with each engine's own."""

import functools
import re
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Literal, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from doctor.data import table
from doctor.diagnosis.phrases import log_pattern
from doctor.engines.registry import installed_engines
from doctor.facts import Fact

Milestone = Literal["starting", "connecting", "loading", "loaded", "ready", "served", "refused", "failed", "stopping"]
ANSWERS: tuple[Milestone, ...] = ("served", "refused", "failed")  # which a server may log for every request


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
    vague: bool = False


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
    quotes: bool = False
    proves: Certainty | None = None


class Circumstance(_Known, frozen=True, kw_only=True):
    """A message that is harmless alone, but changes what to do about some causes."""

    bears_on: tuple[str, ...]
    fix: str


Known = Signature | Symptom | Circumstance


class Suspect(Fact, frozen=True, forbid_unknown_fields=True):
    says: str
    confirm: str


class Knowledge(Fact, frozen=True, forbid_unknown_fields=True):
    signature: tuple[Signature, ...]
    symptom: tuple[Symptom, ...]
    circumstance: tuple[Circumstance, ...]
    suspect: dict[str, Suspect]
    milestone: dict[Milestone, tuple[str, ...]]

    @property
    def entries(self) -> tuple[Known, ...]:
        return (*self.signature, *self.symptom, *self.circumstance)


class EngineLogs(Fact, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """An engine's logs.toml. Its strings are regular expressions, but for `setting_names` and `gpu_factors`."""

    mentions: str  # shows that a log is this engine's
    lends_kernels: bool = False  # so other engines' logs mention it too
    embeds_another: bool = False  # so its logs mention that engine too
    version: str = "(?!)"  # with the version as its first group
    signs_of_release: dict[str, str] = {}  # a release: what only it and later ones print
    before_model: str = "(?!)"  # what precedes the model's name, where no flag does
    image: str = "(?!)"  # its images, without a tag
    changed_settings: str = "(?!)"  # what opens its dump of the settings that are not defaults, up to the bracket
    all_settings: str = "(?!)"  # likewise, of a dump of them all
    defaults: dict[str, str] = {}  # by flag or variable, where its options do not give the default
    gpu_factors: tuple[str, ...] = ()  # the options that multiply the GPUs that it needs, beside the shards
    one_rank: str = "(?!)"  # shows that it runs on one GPU
    requests: tuple[str, ...] = ()  # how it starts a line that quotes a client's prompt
    client_errors: tuple[str, ...] = ()  # its errors for one bad request, after which it serves on
    setting_names: dict[str, tuple[str, ...]] = {}  # what it calls a setting, beside its flags
    wordings: dict[str, tuple[str, ...]] = {}  # further `match` patterns, by the id of a shared entry
    milestone: dict[Milestone, tuple[str, ...]] = {}
    signature: tuple[Signature, ...] = ()
    symptom: tuple[Symptom, ...] = ()


Entry = TypeVar("Entry", Signature, Symptom, Circumstance)


class _Tables(NamedTuple):
    known: Knowledge
    logs: dict[str, EngineLogs]
    problems: dict[str, str]


def knowledge() -> Knowledge:
    return _load().known


def engine_logs() -> Mapping[str, EngineLogs]:
    return _load().logs


def broken_logs() -> Mapping[str, str]:
    """Says why each engine's logs.toml that was left out was. A static check never reads them."""
    return _load().problems


@functools.cache
def _load() -> _Tables:
    known, sound, problems = table("signatures", Knowledge), {}, {}
    for name, engine in installed_engines().items():
        if engine.logs is None:
            continue
        try:
            logs = msgspec.toml.decode(engine.logs.read_bytes(), type=EngineLogs)
            _validate(logs, known)
            known, sound[name] = _extended(known, logs, name), logs
        except (OSError, ValueError, re.error, msgspec.DecodeError) as error:
            problems[name] = f"{engine.logs}: {error}"
    return _Tables(known, sound, problems)


def _validate(logs: EngineLogs, known: Knowledge) -> None:
    own: tuple[_Known, ...] = (*logs.signature, *logs.symptom)
    if unknown := logs.wordings.keys() - {each.id for each in known.entries}:
        raise ValueError(f"it adds wordings to {min(unknown)}, which is no entry")
    if unknown := {suspect for each in logs.symptom for suspect in each.suspects} - known.suspect.keys():
        raise ValueError(f"{min(unknown)} is not a known suspect")
    sources = chain(*logs.wordings.values(), *logs.milestone.values(), *(entry.match for entry in own))
    for source in sources:
        re.compile(log_pattern(source).source, re.I)
    for pattern in (logs.mentions, logs.version, logs.before_model, logs.image, *logs.signs_of_release.values()):
        re.compile(pattern)
    for pattern in (logs.changed_settings, logs.all_settings, logs.one_rank, *logs.defaults.values()):
        re.compile(pattern)
    for pattern in (*logs.requests, *logs.client_errors, *(entry.unless or "" for entry in own)):
        re.compile(f"(?:{pattern})")  # as one alternative among others


def _extended(known: Knowledge, logs: EngineLogs, engine: str) -> Knowledge:
    return replace(
        known,
        signature=_joined(known.signature, logs.signature, logs, engine),
        symptom=_joined(known.symptom, logs.symptom, logs, engine),
        circumstance=_joined(known.circumstance, (), logs, engine),
        milestone={name: (*shared, *logs.milestone.get(name, ())) for name, shared in known.milestone.items()},
    )


def _joined(shared: Iterable[Entry], own: Iterable[Entry], logs: EngineLogs, engine: str) -> tuple[Entry, ...]:
    entries = [replace(entry, match=entry.match + logs.wordings.get(entry.id, ())) for entry in shared]
    for entry in own:
        place = [each.id for each in entries].index(entry.before) if entry.before else 0
        entries.insert(place, replace(entry, engine=engine))
    return tuple(entries)
