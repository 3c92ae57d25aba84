"""Variables whose values an engine converts, so that other text stops it."""

import re
from collections.abc import Callable, Iterator, Mapping

from doctor.engines.deploy import AnyDeploy
from doctor.engines.objections import caution, refusal
from doctor.facts.finding import Basis, Finding
from doctor.target import changed_variables

INTEGER, NUMBER, SWITCH = "a whole number", "a number", "true or false"
SWITCH_WORDS = ("true", "1", "yes", "y", "on", "false", "0", "no", "n", "off")
CONVERSIONS: dict[str, Callable[[str], object]] = {
    INTEGER: int,
    NUMBER: float,
    SWITCH: lambda text: SWITCH_WORDS.index(text.lower()),
}
SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://")
LONGEST_SHOWN = 60


def environment(deploy: AnyDeploy) -> dict[str, str]:
    """Gives what was recorded for the engine, as its launch command changes it."""
    launch = deploy.request.launch
    return changed_variables(deploy.installed.env, launch.env if launch else {})


def malformed(env: Mapping[str, str], kinds: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yields the name and the kind of each variable that cannot be converted."""
    for name in sorted(env.keys() & kinds.keys()):
        try:
            CONVERSIONS[kinds[name]](env[name])
        except ValueError:
            yield name, kinds[name]


def variable_objection(deploy: AnyDeploy, name: str, kind: str, *, is_fatal: bool, basis: Basis) -> Finding:
    """Objects to a malformed variable. One that is not fatal stops the engine only if it is read."""
    value, engine = environment(deploy)[name], deploy.request.engine
    summary = f"{name} must be {kind}, and is {value[:LONGEST_SHOWN]!r}"
    evidence = [f"{engine} stops on it at start-up." if is_fatal else f"{engine} may stop on it, or ignore it."]
    fix = "Correct it, or unset it."
    if SERVICE_LINK.match(value):
        evidence.append("Kubernetes sets such a variable in every pod, for each Service of the namespace.")
        fix = "Set enableServiceLinks: false in the pod, or rename the Service."
    objection = refusal if is_fatal else caution
    return objection("engine.flags", "variable-converts", summary, *evidence, fix=fix, basis=basis, subject=name)
