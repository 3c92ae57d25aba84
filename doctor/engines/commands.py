"""A launch command against the installed engine's own parser."""

import re
from collections.abc import Iterator

from doctor.engines.deploy import Deploy
from doctor.errors import did_you_mean
from doctor.facts import Finding, Fix, Launch, failed, warned
from doctor.launch.flags import flag_table, uses

ID = "engine.flags"


def command_objections(deploy: Deploy, is_current: bool) -> Iterator[Finding]:
    request, launch = deploy.request, deploy.request.launch
    if launch is None:
        return
    for problem in launch.refused:
        say = failed if is_current else warned
        yield say(f"{request.engine} will refuse the command: {problem}", fix=Fix("Correct it."), id=ID)
    if request.model_id is None:
        yield warned("The command names no model, so none was judged", fix=Fix("Name it in the command."), id=ID)
    if not request.engine_version:  # which asks about another release than the installed one
        yield from _unknown_flags(launch, request.engine, deploy.installed.flags)
        yield from _unknown_values(launch, request.engine, deploy.installed.choices)


def _unknown_flags(launch: Launch, engine: str, known: tuple[str, ...]) -> Iterator[Finding]:
    abbreviates, lists_short_ones = flag_table(engine).abbreviates, any(name[1] != "-" for name in known)
    for flag in launch.flags if known else ():
        spellings = (flag, re.sub("^--no-", "--", flag)) if abbreviates else (flag,)
        is_known = any(name == each or (abbreviates and name.startswith(each)) for name in known for each in spellings)
        if not is_known and (flag.startswith("--") or lists_short_ones):
            fix = Fix(f"Correct it, or leave it out.{did_you_mean(flag, known)}")
            yield failed(f"The installed {engine} has no flag {flag}", fix=fix, id=ID, subject=flag)


def _unknown_values(launch: Launch, engine: str, choices: dict[str, tuple[str, ...]]) -> Iterator[Finding]:
    if any(flag.endswith("-plugin") for flag in launch.flags):  # it may add to them
        return
    for use in uses(launch.arguments, flag_table(engine)):
        known = choices.get(use.flag, ())
        if known and use.values and use.values[0].lower() not in ("auto", *map(str.lower, known)):
            fix = Fix(f"It takes {', '.join(known)}.{did_you_mean(use.values[0], known)}")
            yield failed(f"The installed {engine} has no {use.flag} {use.values[0]}", fix=fix, id=ID, subject=use.flag)
