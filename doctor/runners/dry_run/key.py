"""What a dry run asks the engine about a request, and when it cannot ask at all."""

from collections.abc import Iterator

from doctor.engines.registry import command_builder_for, engine_named
from doctor.facts import Facts
from doctor.facts.dry_run import DryRunKey, SimulatedGpus
from doctor.memory.budget import free_on
from doctor.memory.overhead import cuda_context
from doctor.runners.loading import loading_job
from doctor.runners.server.command import arguments_of

DEVICES = {"cuda": "an NVIDIA GPU", "rocm": "an AMD GPU", "mps": "an Apple GPU", "cpu": "the CPU"}


def key_of(facts: Facts) -> DryRunKey:
    """Gives what a dry run of this request asks. `facts.plan` must be one that no dry run has changed."""
    plan, startup = facts.plan, engine_named(facts.request.engine).startup
    if (startup and startup.is_library) or not command_builder_for(facts.request).uses_engine_flags:
        load = loading_job(facts, task=None) | {"quantize": facts.request.quantize}
        arguments = [f"{name}={value}" for name, value in load.items() if value]
    else:
        arguments = arguments_of(facts)
    return DryRunKey(
        engine=plan.engine, engine_version=plan.engine_version, arguments=tuple(arguments), gpus=_simulated(facts)
    )


def _simulated(facts: Facts) -> SimulatedGpus | None:
    """Describes the GPUs to simulate: every visible one, not only those that the engine will use."""
    if facts.plan.device != "cuda" or not facts.plan.gpus:
        return None
    idle = facts.request.assume_idle
    fullest = min(facts.plan.gpus, key=lambda gpu: free_on(gpu, idle))
    return SimulatedGpus(
        count=max(len(facts.machine.visible_gpus("nvidia")), _packed_gpus(facts)),
        name=fullest.name,
        capability=fullest.capability or (0, 0),
        total_bytes=fullest.total_bytes,
        free_bytes=free_on(fullest, idle),
        context_bytes=round(cuda_context(fullest)),
    )


def _packed_gpus(facts: Facts) -> int:
    """Counts the GPUs of a command that starts its ranks on every machine. It is given as many copies of this one's."""
    topology, assignment = facts.plan.topology, facts.request.assignment
    is_packed = topology and not (topology.nodes or topology.lacks) and assignment and assignment.gpus
    return topology.gpus if topology and is_packed else 0


def obstacles(facts: Facts) -> Iterator[str]:
    """Yields the reasons for which the engine's answer would say nothing of this deploy."""
    if engine_named(facts.request.engine).startup:
        yield from _of_the_engine(facts)
    yield from lasting_obstacles(facts)


def lasting_obstacles(facts: Facts) -> Iterator[str]:
    """Yields the obstacles that would remain with the right release installed."""
    plan, startup = facts.plan, engine_named(facts.request.engine).startup
    if startup is None:
        yield f"There is no dry run for {plan.engine}."
        return
    if startup.module and (facts.request.image or facts.request.container):
        yield f"There is no dry run for {plan.engine} inside an image."
    if plan.device not in startup.devices:
        yield f"There is no dry run for {plan.engine} on {DEVICES[plan.device]}."
    if startup.driver and plan.device == "cuda":
        yield from _of_the_gpus(facts)
    yield from _of_the_model(facts)


def _of_the_engine(facts: Facts) -> Iterator[str]:
    plan, installed = facts.plan, facts.stack.engines.get(facts.plan.engine)
    if installed is None:
        yield f"{plan.engine} is not installed here."
    elif facts.request.engine_version not in (None, installed.version, (installed.version or "").partition("+")[0]):
        yield f"The installed {plan.engine} is {installed.version}, and the question is about {plan.engine_version}."


def _of_the_gpus(facts: Facts) -> Iterator[str]:
    plan = facts.plan
    if plan.spans_machines and not _packed_gpus(facts):
        yield "The deploy spans several machines."
    if len(plan.gpus) < max(plan.gpus_needed, 1):
        yield "The GPUs that the deploy needs are not there to be copied."
    if not all(gpu.capability and gpu.total_bytes for gpu in plan.gpus):
        yield "A GPU's compute capability or size is unknown."
    if len({gpu.capability for gpu in plan.gpus}) > 1:
        yield "The GPUs are of different generations, and simulated ones are all alike."


def _of_the_model(facts: Facts) -> Iterator[str]:
    model, launch = facts.model, facts.request.launch
    if launch and launch.model:
        yield f"The command's own model, {launch.model}, is not at hand."
    for each in (model, *model.companions.values()) if model else ():
        if each.access or not each.parts:
            yield f"The files of {each.id} could not be read."
        if each.is_derived:
            yield f"{each.id} has no weights to load."
        if any(part.format == "pickle" and part.download for part in each.parts):
            yield f"The weights of {each.id} are pickles, which load only when they are whole."
