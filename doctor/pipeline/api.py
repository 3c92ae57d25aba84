"""The entry point for Python callers, and for the command line."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from msgspec.structs import replace

from doctor.config.files import Config, choose_config
from doctor.config.found import (
    distrusting_its_model,
    for_files,
    found_config,
    require_nothing_runs,
    require_only_descriptions,
)
from doctor.config.values import Fields, by_main_name, command_words, listed
from doctor.config.variables import given_variables, with_secrets_hidden
from doctor.errors import EMPTY, UsageError
from doctor.facts import Report, ReportSet, Request
from doctor.facts.source import Definition, Source
from doctor.machines.named import with_fleet_apart
from doctor.pipeline.request import make_request
from doctor.pipeline.stages import examine
from doctor.progress import Progress
from doctor.report.redaction.known_secrets import KnownSecrets
from doctor.report.redaction.messages import DiscreetProgress, hiding_in_errors, note_settings
from doctor.report.redaction.redact import redacted
from doctor.target import Target
from doctor.workloads.allowed_paths import confined

if TYPE_CHECKING:
    from doctor.machines.host import Host

OF_THE_CALL = ("file", "allow_read", "env", "yes")  # the settings that say nothing of a deploy
Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


@overload
def check(model_id: str | os.PathLike[str] | None = None, *, cluster: str, **settings: Any) -> ReportSet: ...
@overload
def check(model_id: str | os.PathLike[str] | None = None, *, file: None = None, **settings: Any) -> Report: ...
@overload
def check(model_id: str | os.PathLike[str] | None = None, *, file: Paths, **settings: Any) -> ReportSet: ...
def check(
    model_id: str | os.PathLike[str] | None = None,
    *,
    command: str | Sequence[str] = (),
    file: Paths | None = None,
    allow_read: Paths | None = None,
    env: Mapping[str, str] | Sequence[str] | None = None,
    yes: bool | None = None,
    replay: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | None = None,
    no_config: bool = False,
    defaults: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Report | ReportSet:
    """Judge a deploy. Settings are the command line's options, with underscores: `quantize="nf4"`, `depth="static"`.

    `command` is the launch command, and `defaults` are settings that it and the others override.
    With `file`, `cluster` or several machines, it gives a ReportSet, with a report for each server on each machine.
    A file sees only the variables in `env`. `yes` allows a download of over 10 GB.
    A config file is read only if `config` names one, which `no_config` forbids.
    A broken deploy is a report whose verdict is "fail". Only a wrong call raises, with `UsageError`.
    """
    secrets = KnownSecrets()
    with hiding_in_errors(secrets):
        named = choose_config(config, no_config or config is None, secrets)
        named = named._replace(settings={**by_main_name(defaults or {}), **named.settings})
        given = settings | {"model_id": model_id, "file": _listed(file), "allow_read": _listed(allow_read)}
        given |= {"env": _assignments(env), "yes": yes}
        return judge(given, command_words(command), replay, named, progress, secrets)


def _listed(paths: Paths | None) -> list[str] | None:
    if paths is None:
        return None
    return [os.fspath(each) for each in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def _assignments(env: Mapping[str, str] | Sequence[str] | None) -> list[str] | None:
    return [f"{name}={value}" for name, value in env.items()] if isinstance(env, Mapping) else listed(env) or None


def judge(
    settings: Mapping[str, Any],
    command: Sequence[str],
    replay: str | os.PathLike[str] | None,
    config: Config,
    progress: Progress | None,
    secrets: KnownSecrets,
) -> Report | ReportSet:
    """Judges a deploy, and adds what it learns to `secrets`, which the caller must hide in any error."""
    host = Target.here()
    for each in (settings, config.settings):
        note_settings(each, host.env, secrets)
    files = _files(settings, command, replay, config)
    has_configs_command = "command" in config.settings and not (files or command or settings.get("url"))
    if settings.get("env") and (replay is not None or not (files or has_configs_command)):
        raise UsageError("--env gives a variable to a --file. A command after -- has yours already.")
    deploy_settings = {name: value for name, value in settings.items() if name not in OF_THE_CALL}
    if replay is not None:
        if command:
            raise UsageError("--replay takes options, not a launch command.")
        from doctor.pipeline.sources import replay as replaying

        return replaying.replay(Path(replay), deploy_settings, secrets)
    require_only_descriptions(config, settings)
    allowed, entries, yes = (settings.get(name) or config.settings.get(name) for name in ("allow_read", "env", "yes"))
    if not all(allowed or ()):
        raise UsageError(EMPTY.format("--allow-read"))
    variables = given_variables(entries or (), host.env)
    secrets.note_variables(variables)
    host = host.with_variables(variables)
    discreet = DiscreetProgress(progress or Progress(), secrets, bool(yes))
    fleet, given, usual = with_fleet_apart(deploy_settings, config.deploy_settings)
    found = found_config(config)
    if files:
        from doctor.pipeline.sources.file_requests import file_call
        from doctor.pipeline.sources.files import judge_files

        call = file_call(by_main_name(given), for_files(config, by_main_name(usual)), host.env, variables, secrets)
        with confined(files, allowed or ()):
            return replace(judge_files(files, call, fleet, host, discreet), found_config=found)
    if has_configs_command and config.is_found:
        with confined((), allowed or ()):
            request = _found_commands_request(config, given, usual, host, variables, secrets)
    else:
        words = config.settings["command"] if has_configs_command else command
        request = make_request(given, words, usual, host, secrets)
    require_nothing_runs(config, settings, request, has_configs_command)
    with distrusting_its_model(config, settings, request, allowed or ()) as marked:
        return replace(_judged(marked, fleet, host, discreet, secrets), found_config=found)


def _found_commands_request(
    config: Config, given: Fields, usual: Fields, host: Target, variables: Mapping[str, str], secrets: KnownSecrets
) -> Request:
    """Reads the command of a config that was only found as a deploy file's is read, so that nothing in it is run."""
    from doctor.pipeline.sources.file_requests import static_if_it_names_code

    try:
        request = make_request(given, config.settings["command"], usual, host, secrets, with_secrets_hidden(variables))
    except UsageError as error:
        raise UsageError(f"{error} The command in {config.path} sees only the variables of --env.") from error
    definition = Definition(name=str(config.path), form="script", source=Source(str(config.path), 0))
    return static_if_it_names_code(replace(request, definition=definition))


def _judged(
    request: Request, fleet: "Sequence[Host]", host: Target, progress: Progress, secrets: KnownSecrets
) -> Report | ReportSet:
    if request.cluster:
        from doctor.pipeline.sources.cluster import judge_cluster

        return judge_cluster(request, host, progress, secrets)
    if fleet:
        from doctor.pipeline.sources.fleet import judge_fleet

        return judge_fleet(request, fleet, host, progress, secrets)
    return redacted(examine(request, host, progress), request, secrets=secrets)


def _files(settings: Mapping[str, Any], command: Sequence[str], replay: object, config: Config) -> list[str]:
    """A config's files count only where the call names nothing else to judge."""
    named = settings.get("file")
    if named is None:
        asks_about_another = command or replay is not None or settings.get("model_id") or settings.get("url")
        return [] if asks_about_another else list(config.settings.get("file", ()))
    if not named or not all(named):
        raise UsageError(EMPTY.format("--file"))
    if replay is not None:
        raise UsageError("--replay judges a report's own servers, so it takes no --file.")
    if not all(map(os.path.exists, command)):  # a shell expands `-f *.yaml` to one option and more words
        raise UsageError("--file holds the servers' commands, so it takes no launch command.")
    return [*named, *command]
