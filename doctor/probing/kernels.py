"""Which kernels a plan will use, and their probes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from doctor.facts import BITSANDBYTES_METHODS, Facts, KernelResult, ProbeResults
from doctor.probing.worker import Worker, torch_devices

DEFAULT_SECONDS = 300.0
DEFAULT_HEAD_DIM = 64


class Probe(NamedTuple):
    name: str
    owner: str
    job: dict[str, Any]


def probe_kernels(facts: Facts, worker: Worker) -> ProbeResults:
    timeout, devices = facts.request.timeout or DEFAULT_SECONDS, torch_devices(facts.plan)
    if failure := worker.run({"job": "startup", "devices": devices}, "starting Python", timeout).failure:
        return ProbeResults(failure=failure)
    results = []
    for device in devices:
        for probe in _probes(facts):
            job = {"job": "kernels", "device": device, "dtype": facts.plan.dtype, **probe.job}
            outcome = worker.run(job, f"running {probe.name} on {device}", timeout, probe.owner)
            results.append(
                KernelResult(
                    name=probe.name, owner=probe.owner, device=device, failure=outcome.failure, **outcome.values
                )
            )
    return ProbeResults(kernels=tuple(results))


def _probes(facts: Facts) -> Iterator[Probe]:
    plan = facts.plan
    head_dim = (facts.shape and facts.shape.head_dim) or DEFAULT_HEAD_DIM
    yield Probe(f"{plan.dtype} matmul", "dtype.supported", {"kind": "matmul"})
    if plan.attention and plan.attention.name == "sdpa":
        yield Probe("sdpa", "attention.supported", {"kind": "sdpa", "head_dim": head_dim})
    if (quantization := plan.quantization) and quantization.method in BITSANDBYTES_METHODS:
        job = {"kind": "bitsandbytes", "method": quantization.method, "double_quant": quantization.double_quant}
        yield Probe(f"bitsandbytes {quantization.method}", "bitsandbytes.build", job)
