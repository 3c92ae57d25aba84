"""Whether the commands of several machines are told where to find each other."""

import ipaddress
from collections.abc import Iterator

from doctor.facts import Facts, Finding, Fix, failed, warned


def meeting_findings(facts: Facts) -> Iterator[Finding]:
    """Judges the rendezvous address. On described machines it only warns, since the command may be a sketch."""
    own = {address for each in facts.partners if each.network for address in _addresses(each)}
    say = failed if facts.request.definition or facts.request.cluster else warned
    rendezvous = dict.fromkeys(
        (each.plan.topology.meeting_flag, each.plan.topology.meets_at) for each in facts.partners if each.plan.topology
    )
    for flag, stated in rendezvous:
        if flag and (problem := _problem(flag, stated, own)):
            fix = Fix(f"Give every command {flag}, with an address of the machine that has rank 0.")
            yield say(f"The machines would not find each other: {problem}", fix=fix, subject=flag).by_rule()
            return


def _addresses(node: Facts) -> list[str]:
    return [interface.address for interface in node.network.interfaces] if node.network else []


def _problem(flag: str, stated: str | None, own: set[str]) -> str | None:
    if stated is None:
        return f"without {flag}, each waits at its own loopback"
    host = stated.rpartition(":")[0].strip("[]") if stated.count(":") == 1 or "]:" in stated else stated
    try:
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:  # a name, which only its own network can resolve
        return None
    if address.is_loopback:
        return f"{flag} is {stated}, which is each one's own loopback"
    return f"{flag} is {stated}, which no node has" if own and not address.is_unspecified and host not in own else None
