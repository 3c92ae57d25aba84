"""The deployments of one command or one model: on this machine, on each of a fleet, or on a cluster's nodes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from doctor.config.found import distrusting_its_model, require_nothing_runs
from doctor.config.variables import with_secrets_hidden
from doctor.errors import UsageError
from doctor.facts import Request
from doctor.facts.base import counted, some_of
from doctor.facts.source import Definition, Source
from doctor.pipeline.call import Call
from doctor.pipeline.checking import validate_ignores
from doctor.pipeline.deployment import Batch
from doctor.pipeline.observing import observe
from doctor.pipeline.request import make_request
from doctor.pipeline.session import Session
from doctor.workloads.allowed_paths import confined

if TYPE_CHECKING:
    from doctor.machines.host import Host


def of_command(call: Call, session: Session) -> Batch:
    if call.has_configs_command and call.config.is_found:
        request = _found_command(call, session)
    else:
        request = make_request(call.given, call.command, call.usual, session.host, session.secrets)
    require_nothing_runs(call.config, call.settings, request, call.has_configs_command)
    validate_ignores(request.ignore, session.checks)
    with distrusting_its_model(call.config, call.settings, request, call.allowed_paths) as request:
        if request.cluster:
            from doctor.pipeline.sources.cluster import of_cluster

            return of_cluster(request, session)
        return (
            _on_fleet(request, call.fleet, session) if call.fleet else Batch([observe(request, session)], is_set=False)
        )


def _found_command(call: Call, session: Session) -> Request:
    """Reads the command of a config that was only found as a deploy file's is read, so that nothing in it is run."""
    from doctor.pipeline.sources.file_requests import static_if_it_names_code

    file, variables = str(call.config.path), with_secrets_hidden(call.variables)
    try:
        with confined((), call.allowed_paths):
            request = make_request(call.given, call.command, call.usual, session.host, session.secrets, variables)
    except UsageError as error:
        raise UsageError(f"{error} The command in {file} sees only the variables of --env.") from error
    definition = Definition(name=file, form="script", source=Source(file, 0))
    return static_if_it_names_code(replace(request, definition=definition))


def _on_fleet(request: Request, fleet: "Sequence[Host]", session: Session) -> Batch:
    from doctor.pipeline.placement.fleet import on_each
    from doctor.pipeline.placement.ranks import assign_ranks

    hosts, notes = _schedulable(fleet, wants_gpus=request.device != "cpu")
    return Batch(assign_ranks(on_each(request, hosts, session)), not_checked=notes)


def _schedulable(hosts: "Sequence[Host]", wants_gpus: bool) -> "tuple[list[Host], list[str]]":
    """Leaves out the nodes of Kubernetes that would be given no server, and says which."""
    cordoned = [each.name for each in hosts if each.is_cordoned]
    kept = [each for each in hosts if not each.is_cordoned]
    if not kept:
        raise UsageError("--machine: every node is cordoned or not ready.")
    with_gpus = [each for each in kept if not each.has_no_gpus] if wants_gpus else []
    notes = [f"Cordoned or not ready, and so left out: {some_of(cordoned)}."] if cordoned else []
    if 0 < len(with_gpus) < len(kept):
        notes.append(f"Without a GPU, and so left out: {counted(len(kept) - len(with_gpus), 'node')}.")
    return with_gpus or kept, notes
