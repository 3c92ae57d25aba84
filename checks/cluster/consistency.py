"""Whether the machines of one deploy are alike where they must be."""

import re
from collections.abc import Callable, Iterator

from doctor.facts import Facts, Finding, Fix, failed, passed, traits, warned
from doctor.facts.base import some_of
from doctor.plugin import check

SAME_SOFTWARE = Fix("Run one image, or one set of packages, on every machine.")
SAME_FILES = Fix("Put the same revision of the model at that path on every machine, or share one volume.")
SAME_FLAGS = Fix("Give every machine's command the same settings. Only its rank may differ.")
SAME_VARIABLES = Fix("Set it alike on every machine, before `ray start`.")
SAME_HARDWARE = Fix("Use alike machines for one deploy. The weakest sets the limits of all.")
# NCCL's ranks hang or fail when they disagree on these.
DECISIVE_VARIABLES = re.compile(r"NCCL_(IB_DISABLE|NET|ALGO|PROTO)")

Traits = dict[str, str]


@check("cluster.consistent", explained_by=["model.access", "model.files"])
def check_nodes_agree(facts: Facts) -> Iterator[Finding]:
    """Do the machines agree on packages, model and settings?

    Compares those that will hold a deploy's ranks. Another release of the engine or of NCCL, other model files, other
    settings and another vendor's GPUs fail. Another driver, card, torch or variable is a warning.
    """
    partners = facts.partners
    if len(partners) < 2:
        return
    engine = facts.plan.engine

    def must_agree(name: str, values: list[str]) -> bool:
        releases = {value.partition("+")[0] for value in values}
        return len(releases) > 1 and (name == engine or name.startswith("nvidia-nccl")) and bool(facts.request.model_id)

    found = [
        *_differences(partners, lambda each: traits.of_software(each, engine), must_agree, SAME_SOFTWARE),
        *_differences(partners, lambda each: traits.of_model(each.model), lambda *_: True, SAME_FILES),
        *_differences(partners, _settings, lambda name, _: name not in ("image", "context"), SAME_FLAGS),
        *_differences(partners, _variables, lambda name, _: bool(DECISIVE_VARIABLES.fullmatch(name)), SAME_VARIABLES),
        *_differences(
            [each for each in partners if each.plan.gpus],
            _hardware,
            lambda name, _: name == "GPU vendor",
            SAME_HARDWARE,
        ),
    ]
    yield from found or [passed("The machines agree in all that was seen of them")]


def _differences(
    partners: list[Facts], traits_of: Callable[[Facts], Traits], fails: Callable[[str, list[str]], bool], fix: Fix
) -> Iterator[Finding]:
    described = [(each.name, traits_of(each)) for each in partners]
    for name in dict.fromkeys(name for _, own in described for name in own):
        having: dict[str, list[str]] = {}
        for machine, own in described:
            having.setdefault(own.get(name, traits.ABSENT), []).append(machine)
        if len(having) > 1:
            commonest_first = sorted(having, key=lambda value: -len(having[value]))
            evidence = (f"{value}: {some_of(list(dict.fromkeys(having[value])))}" for value in commonest_first)
            say = failed if fails(name, commonest_first) else warned
            yield say(f"The machines differ in {name}: {some_of(commonest_first)}", *evidence, fix=fix, subject=name)


def _settings(facts: Facts) -> Traits:
    """Gives the settings to compare, which differ only where each machine has a command of its own."""
    request, topology = facts.request, facts.plan.topology
    settings = {
        "model": request.model_id,
        "engine release": request.engine_version,
        "image": request.container and request.container.image,
        "tensor parallelism": facts.plan.tensor_parallel,
        "GPUs in all": topology and topology.gpus,
        "number of machines": topology and topology.nodes,
        "dtype": request.dtype,
        "quantization": request.quantize,
        "context": request.max_total_tokens,
    }
    return {name: str(value) for name, value in settings.items() if value}


def _variables(facts: Facts) -> Traits:
    return traits.of_variables(facts.worker_variables)


def _hardware(facts: Facts) -> Traits:
    machine, gpus = facts.machine, facts.plan.gpus
    hardware = {
        "GPU vendor": gpus[0].vendor,
        "card": ", ".join(sorted({gpu.name for gpu in gpus})),
        "driver": machine.nvidia.version or machine.amd.version,
        "architecture": machine.cpu.arch,
    }
    return {name: value for name, value in hardware.items() if value}
