"""What tells one machine of a set from another, in words."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping

import msgspec

from doctor.facts.base import GIB, dotted, size
from doctor.facts.machine import Gpu, Machine
from doctor.facts.model import Model
from doctor.facts.report import Observations

ABSENT = "none"
# Those whose code runs in every rank.
PACKAGES = re.compile(r"torch|transformers|triton|xformers|flash-attn|flashinfer-python|bitsandbytes|nvidia-nccl-cu\d+")
# These name something of the machine itself, or change only what is logged.
OWN_TO_A_MACHINE = re.compile(r"\w*(IFNAME|HCA|_IP|DEVICES|DEBUG\w*|TOPO_FILE|VERSION)")
CPU_LEVELS = ("avx512f", "avx2", "avx")


def names_of(gpus: Iterable[Gpu]) -> str:
    names = Counter(gpu.name for gpu in gpus)
    return ", ".join(name if count == 1 else f"{count} x {name}" for name, count in names.items())


def of_machine(machine: Machine) -> dict[str, str]:
    flags = machine.cpu.flags
    faults = dict.fromkeys(fault for gpu in machine.gpus for fault in (gpu.error, *gpu.health.faults) if fault)
    traits = {
        "driver": _driver(machine),
        "GPU faults": ", ".join(faults),
        **machine.masks,
        "architecture": machine.cpu.arch,
        "CPU instructions": flags and next((level for level in CPU_LEVELS if level in flags), "no avx"),
        "RAM": machine.ram.total_bytes and f"{machine.ram.total_bytes / GIB:,.0f} GiB",
        "shared memory": machine.shm and f"{machine.shm.total_bytes / GIB:.3g} GiB",
    }
    return {name: str(value) for name, value in traits.items() if value}


def _driver(machine: Machine) -> str | None:
    nvidia = machine.nvidia
    if version := nvidia.version or machine.amd.version:
        return version
    if fault := nvidia.nvml_error or nvidia.cuda_error:
        return fault.text
    return f"for CUDA {dotted(nvidia.cuda)}" if nvidia.cuda else None


def of_software(seen: Observations, engine: str) -> dict[str, str]:
    stack, installed = seen.stack, seen.stack.engines.get(engine)
    traits = {engine: installed.version or "installed"} if installed else {}
    traits |= {name: version for name, version in stack.packages.items() if PACKAGES.fullmatch(name)}
    return traits | ({"torch": stack.torch.version} if stack.torch else {})


def of_variables(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if not OWN_TO_A_MACHINE.fullmatch(name)}


def of_model(model: Model | None) -> dict[str, str]:
    """Describes a model. The digest covers its config, files' sizes and tensors' shapes, but no values."""
    if model is None or model.checkpoint is None:
        return {}
    files = model.checkpoint.weight_files
    described = msgspec.json.encode((model.config, files, model.tensors), order="sorted")
    return {"model files": f"{size(sum(files.values()))} with digest {hashlib.sha256(described).hexdigest()[:8]}"}
