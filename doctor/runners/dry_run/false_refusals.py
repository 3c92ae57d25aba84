"""Refusals that are true of the dry run, and need not be true of the deploy."""

import re

from doctor.engines.registry import engine_named
from doctor.facts import Facts
from doctor.facts.dry_run import DryRun
from doctor.facts.request import Launch, Request
from doctor.facts.runs import Failure

NO_SUCH_FILE = re.compile(r"FileNotFound|No such file|(does not|doesn't) exist|not a directory|failed to open", re.I)
OF_THE_HOST = re.compile(r"(CPU|host|system) memory|\bRAM\b|/dev/shm", re.I)
NO_SUCH_FLAG = re.compile(r"(?:unrecognized arguments|invalid argument): (.*)")


def without_false_refusal(run: DryRun, facts: Facts) -> DryRun:
    """Turns a refusal that may be false of the deploy into "unknown"."""
    if not (run.failure and (doubt := _doubt_about(run, run.failure, facts.request))):
        return run
    return DryRun(key=run.key, outcome="unknown", stage=run.stage, reason=f"{doubt} {run.failure.evidence[0]}")


def _doubt_about(run: DryRun, failure: Failure, request: Request) -> str | None:
    message, launch = failure.evidence[0], request.launch or Launch()
    lacks_file = bool(NO_SUCH_FILE.search(message))
    if lacks_file and request.machine:
        return "A file is not here, and may be on the snapshot's machine."
    if (request.machine or request.gpu) and OF_THE_HOST.search(message):
        return "The engine judged this machine's RAM, and the question is about another."
    if launch.skipped and (lacks_file or failure.cause == "engine.packages"):
        return "Something is missing that the shell line's other commands may provide."
    if (refused := _refused_flags(message)) and refused <= _flags_of(run, request) - set(launch.flags):
        return "The installed release lacks a flag in which llmdoctor wrote a setting."
    return None


def _refused_flags(message: str) -> set[str]:
    complaint = NO_SUCH_FLAG.search(message)
    return {word for word in complaint[1].split() if word.startswith("-")} if complaint else set()


def _flags_of(run: DryRun, request: Request) -> set[str | None]:
    return {use.flag for use in engine_named(request.engine).command_line.uses(run.key.arguments)}
