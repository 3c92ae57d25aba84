"""What the checks of a cluster share: the length of their lists, and the fix that names the interface to set."""

from collections.abc import Sequence

from doctor.facts import Facts, Fix
from doctor.facts.base import some_of
from doctor.facts.network import GLOO_VARIABLE, NCCL_VARIABLE

MAX_LISTED = 8
VARIABLES = {"Gloo": GLOO_VARIABLE, "NCCL": NCCL_VARIABLE}


def rays_interface(facts: Facts) -> str | None:
    """Names the interface that Ray uses. Ray already talks over it, so it is known to join the machines."""
    interface = facts.node and facts.network and facts.network.holding(facts.node.address)
    return interface.name if interface else None


def set_the_interface(library: str, nodes: Sequence[Facts]) -> Fix:
    variable, by_name = VARIABLES[library], dict[str, list[str]]()
    for node in nodes:
        if name := rays_interface(node):
            by_name.setdefault(name, []).append(node.name)
    if not by_name:
        return Fix(f"Set {variable} to the interface that joins the machines, on each before `ray start`.")
    places = "; ".join(f"{name} on {some_of(machines)}" for name, machines in by_name.items())
    stated = nodes[0].node.given_variables.get(variable) if nodes[0].node else None
    is_the_commands = stated is not None and nodes[0].worker_variables.get(variable) == stated
    when = "For the server's command" if is_the_commands else "Before `ray start`"
    text = f"{when}, set {variable} to the interface that Ray uses: {places}."
    if stated is not None and not is_the_commands:
        text += f" The value that the command has does not reach {nodes[0].plan.engine}'s workers."
    return Fix(text, f"export {variable}={next(iter(by_name))}" if len(by_name) == 1 else None)
