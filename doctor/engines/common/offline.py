"""What a deploy has to rely on when it is told not to ask the Hub."""

from collections.abc import Mapping

from doctor.facts import Request
from doctor.facts.machine import Machine
from doctor.facts.stack import KernelCache, Stack
from doctor.hub_settings import TRUE
from doctor.target import changed_variables


def is_offline(request: Request, inherited: Mapping[str, str]) -> bool:
    env = changed_variables(inherited, request.launch.env if request.launch else {})
    return (env.get("HF_HUB_OFFLINE") or env.get("TRANSFORMERS_OFFLINE", "")).lower() in TRUE


def offline_kernel_cache(request: Request, machine: Machine, stack: Stack) -> KernelCache | None:
    """Gives the kernel cache of an offline deploy, or None if it may be another than the one that was seen."""
    is_elsewhere = machine.origin != "here" or request.container or request.image or request.definition
    return stack.kernel_cache if is_offline(request, stack.env) and not is_elsewhere else None
