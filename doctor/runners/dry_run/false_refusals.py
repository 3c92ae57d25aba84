"""Refusals that are true of the dry run, and need not be true of the deploy."""

import re

from doctor.engines.registry import engine_named
from doctor.facts import Facts
from doctor.facts.dry_run import DryRun
from doctor.facts.request import Launch
from doctor.facts.runs import Failure

NO_SUCH_FILE = re.compile(r"FileNotFound|No such file|(does not|doesn't) exist|not a directory|failed to open", re.I)
OF_THE_HOST = re.compile(r"(CPU|host|system) memory|\bRAM\b|/dev/shm", re.I)
NO_SUCH_FLAG = re.compile(r"(?:unrecognized arguments|invalid argument): (.*)")


def excused(run: DryRun, facts: Facts) -> DryRun:
    excuse = run.failure and _excuse(run, run.failure, facts)
    if not (run.failure and excuse):
        return run
    return DryRun(key=run.key, outcome="unknown", stage=run.stage, reason=f"{excuse} {run.failure.evidence[0]}")


def _excuse(run: DryRun, failure: Failure, facts: Facts) -> str | None:
    request, words = facts.request, failure.evidence[0]
    launch = request.launch or Launch()
    lacks_file = bool(NO_SUCH_FILE.search(words))
    if lacks_file and request.machine:
        return "A file is not here, and may be on the snapshot's machine."
    if (request.machine or request.gpu) and OF_THE_HOST.search(words):
        return "The engine judged this machine's RAM, and the question is about another."
    if launch.skipped and (lacks_file or failure.cause == "engine.packages"):
        return "Something is missing that the shell line's other commands may provide."
    if complaint := NO_SUCH_FLAG.search(words):
        line = engine_named(request.engine).command_line
        added = {use.flag for use in line.uses(run.key.arguments)} - set(launch.flags)
        named = {word for word in complaint[1].split() if word.startswith("-")}
        if named and named <= added:
            return "The installed release lacks a flag in which llmdoctor wrote a setting."
    return None
