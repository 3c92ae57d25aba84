"""Judges each server in some deploy files."""

from collections.abc import Sequence

from msgspec.structs import replace

from doctor.config.settings import SETTINGS
from doctor.config.values import tidy
from doctor.config.variables import defaults_taken
from doctor.engines.registry import command_lines
from doctor.facts import Finding, Fix, Report, ReportSet, Request, unanswered
from doctor.facts.base import counted
from doctor.facts.model import Model
from doctor.launch.recognising import server_test
from doctor.machines.cards import is_card
from doctor.machines.host import Host
from doctor.pipeline.memo import Memo
from doctor.pipeline.placement.neighbours import sharing_machines
from doctor.pipeline.placement.pods import Command, pod_groups_of, selects_other_cards, sites_of, without_broken_groups
from doctor.pipeline.placement.together import about_the_whole, for_each, one_of_each_kind
from doctor.pipeline.plugins import load_checks
from doctor.pipeline.sets import set_of
from doctor.pipeline.sources.file_requests import FileCall, requests_for
from doctor.pipeline.sources.fleet import Surveyor
from doctor.pipeline.sources.served_models import model_files, with_their_models
from doctor.pipeline.sources.stand_in_model import stand_in_refusals, with_note
from doctor.pipeline.stages import examine, judged_from, observed
from doctor.progress import Progress
from doctor.report.redaction.redact import redacted
from doctor.target import Target
from doctor.threads import in_parallel
from doctor.workloads.deploy_file import Reading, Server
from doctor.workloads.readers import FilesByReader, read_files

SIDE_BY_SIDE = 8  # static checks, which mostly wait for the Hub
MAX_SEARCHES = 5  # for settings that would pass. Each judges its server dozens of times.
ONE_REPLICA = "One replica of each server was placed on an empty fleet. Whether all fit at once was not judged."
OTHER_CARDS = "The file selects {}, so that was judged, and not the hardware that the call names."
NO_SERVER_FIX = Fix(
    "Give the files that start an engine from `--engine list`. For an image of your own whose entrypoint is one of"
    " them, name it with --engine."
)


def judge_files(
    names: Sequence[str], call: FileCall, fleet: Sequence[Host], host: Target, progress: Progress
) -> ReportSet:
    files, unsearched = read_files(names, model_files())
    servers = with_their_models(_servers(files, call))
    if not servers:
        nothing = unanswered(f"No server was found in {', '.join(names)}", fix=NO_SERVER_FIX, id="engine.flags")
        return redacted(set_of((), (nothing,), unsearched), secrets=call.secrets)
    surveyor = Surveyor(host, progress, Memo())
    commands = without_broken_groups(_commands(servers, call, fleet, surveyor))
    plain = [each.request for each in commands if not each.is_on_several]
    alone = sharing_machines(_examined(plain, surveyor), surveyor.judge_again)
    pod_groups = pod_groups_of([each for each in commands if each.is_on_several])
    sites = [site for pod_group in pod_groups for site in sites_of(pod_group, surveyor)]
    kinds = sharing_machines(list(map(surveyor.judge, one_of_each_kind(sites))), surveyor.judge_again)
    assign_ranks = for_each(sites, kinds, call.secrets)
    reports = [*(redacted(report, report.request, secrets=call.secrets) for report in alone), *assign_ranks]
    is_scheduled = any(each.fleet and each.server.is_scheduled for each in commands)
    defaults = defaults_taken(servers, files, call.variables)
    notes = [*redacted([*unsearched, *defaults], secrets=call.secrets), *([ONE_REPLICA] if is_scheduled else [])]
    of_the_whole = about_the_whole(assign_ranks, load_checks()) if assign_ranks else []
    return set_of(reports, [*of_the_whole, *_unused_model(reports, commands, call)], notes)


def _unused_model(reports: Sequence[Report], commands: Sequence[Command], call: FileCall) -> list[Finding]:
    """A go for other models would not answer a call that asks about this one."""
    asked = call.given.get("model_id")
    is_used = any(each.request.model_id == tidy(SETTINGS["model_id"], asked) for each in commands) if asked else True
    if is_used or any(report.exit_code for report in reports):
        return []
    fix = Fix("Leave out --model-id, or change the model in the file.")
    return [
        unanswered("--model-id was not judged, since the files' own models could be read", fix=fix, id="model.access")
    ]


def _commands(servers: Sequence[Server], call: FileCall, fleet: Sequence[Host], surveyor: Surveyor) -> list[Command]:
    """What a file says of a server's card and its model outranks what the call says of all."""
    commands: list[Command] = []
    for server, refusal in zip(servers, _stand_in_refusals(servers, call, fleet, surveyor), strict=True):
        own = call.without("model_id") if refusal else call
        is_outranked = selects_other_cards(server, call.settings, fleet)
        note = OTHER_CARDS.format(" or ".join(server.cards)) if is_outranked else None
        requests = requests_for(server, own.without("gpu", "machine") if is_outranked else own)
        noted = (with_note(with_note(request, refusal), note) for request in requests)
        commands += (Command(server, request, () if is_outranked else fleet) for request in noted)
    return commands


def _stand_in_refusals(
    servers: Sequence[Server], call: FileCall, fleet: Sequence[Host], surveyor: Surveyor
) -> Sequence[str | None]:
    if not call.given.get("model_id"):
        return [None] * len(servers)

    def model_of(request: Request) -> Model | None:
        machine = fleet[0].machine if fleet else None
        return observed(request, surveyor.host, surveyor.progress, surveyor.memo, machine).model

    as_written = [next(requests_for(server, call.without("model_id"))) for server in servers]
    return stand_in_refusals(servers, as_written, model_of)


def _servers(files: FilesByReader, call: FileCall) -> list[Server]:
    """--engine makes a server of any image, but only where none shows itself: most files hold other images too."""

    def found(takes_any_image: bool) -> list[Server]:
        is_known = server_test(command_lines(), takes_any_image)

        def is_server(words: Sequence[str], image: str | None) -> bool:
            return is_known(words, image) or (call.image is not None and image == call.image.name)

        reading = Reading(env=call.env_for_files, is_server=is_server, is_card=is_card)
        return [server for reader, own in files.items() for server in reader.read(own, reading)]

    servers = found(takes_any_image=False)
    shows_itself = any(not server.workload.unreadable for server in servers)
    return found(takes_any_image=True) if call.sets("engine") and not shows_itself else servers


def _examined(requests: Sequence[Request], surveyor: Surveyor) -> list[Report]:
    host, progress, memo = surveyor.host, surveyor.progress, surveyor.memo
    if len(requests) < 2 or any(request.depth != "static" or request.image for request in requests):
        return [examine(request, host, progress, memo) for request in requests]
    progress.step(f"judging {counted(len(requests), 'server')}")
    reports = in_parallel(lambda each: examine(_without_search(each), host, Progress(), memo), requests, SIDE_BY_SIDE)
    failing = [number for number, report in enumerate(reports) if report.verdict == "fail"]
    for number in failing[:MAX_SEARCHES]:
        reports[number] = judged_from(requests[number], reports[number].facts, load_checks())
    return reports


def _without_search(request: Request) -> Request:
    assert request.definition
    return replace(request, definition=replace(request.definition, seeks_fixes=False))
