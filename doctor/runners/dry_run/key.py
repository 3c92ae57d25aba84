"""What a dry run asks the engine about a request."""

from doctor.engines.registry import command_builder_for, engine_named
from doctor.facts import Facts
from doctor.facts.dry_run import DryRunKey, SimulatedGpus
from doctor.memory.budget import free_on
from doctor.memory.overhead import cuda_context
from doctor.runners.dry_run.obstacles import packed_gpus
from doctor.runners.loading import loading_job
from doctor.runners.server.command import arguments_of


def key_of(facts: Facts) -> DryRunKey:
    """Gives what a dry run of this request asks. `facts.plan` must be one that no dry run has changed."""
    plan, startup = facts.plan, engine_named(facts.request.engine).startup
    if (startup and startup.is_library) or not command_builder_for(facts.request).uses_engine_flags:
        load = loading_job(facts, task=None) | {"quantize": facts.request.quantize}
        arguments = [f"{name}={value}" for name, value in load.items() if value]
    else:
        arguments = arguments_of(facts)
    variables = command_builder_for(facts.request).server_variables(plan.implied)
    return DryRunKey(
        engine=plan.engine,
        engine_version=plan.engine_version,
        arguments=tuple(arguments),
        variables=tuple(f"{name}={value}" for name, value in variables.items()),
        gpus=_simulated(facts),
    )


def _simulated(facts: Facts) -> SimulatedGpus | None:
    """Describes the GPUs to simulate: every visible one, not only those that the engine will use."""
    if facts.plan.device != "cuda" or not facts.plan.gpus:
        return None
    idle = facts.request.assume_idle
    fullest = min(facts.plan.gpus, key=lambda gpu: free_on(gpu, idle))
    return SimulatedGpus(
        count=max(len(facts.machine.visible_gpus("nvidia")), packed_gpus(facts)),
        name=fullest.name,
        capability=fullest.capability or (0, 0),
        total_bytes=fullest.total_bytes,
        free_bytes=free_on(fullest, idle),
        context_bytes=round(cuda_context(fullest)),
    )
