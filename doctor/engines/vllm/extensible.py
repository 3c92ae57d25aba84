"""Whether vLLM's cache is extensible, by _resolve_extensible_kv_cache in config/vllm.py of 0.35.0 and 0.36.0.

One that is not takes a fixed share of the GPU, which must be free at start-up.
"""

from doctor.engines.parts import Placement
from doctor.engines.vllm.behaviour import VllmDeploy

NO_IMEX = "Its KV connector turns the extensible cache off, unless an IMEX channel can be opened."
WSL = "Under WSL2 the driver may lack the virtual memory that the extensible cache needs."


def is_extensible(deploy: VllmDeploy, placement: Placement) -> bool:
    options = deploy.options
    if options.cache_bytes or options.cache_blocks is not None or options.elastic_experts:
        return False
    if options.extensible_cache is not None:
        return options.extensible_cache
    has_it = deploy.behaviour.extensible_cache or deploy.flag("extensible_cache") in deploy.installed.flags
    obstacles = {"plain", "fabric", *(["registered"] if placement.device == "rocm" else [])}
    return has_it and not obstacles.intersection(options.cache_access)


def doubt_about(deploy: VllmDeploy, placement: Placement) -> str | None:
    """Says why `is_extensible` may be wrong. Neither an IMEX channel nor the driver's virtual memory is observed."""
    if is_extensible(deploy, placement):
        return WSL if deploy.machine.wsl else None
    architecture = placement.architecture
    may_have_imex = architecture.is_hopper or architecture.is_datacenter_blackwell
    is_only_obstacle = is_extensible(deploy.with_options(cache_access=()), placement)
    return NO_IMEX if may_have_imex and is_only_obstacle and "plain" not in deploy.options.cache_access else None
