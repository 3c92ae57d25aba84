"""How a child is told to load a model with transformers."""

from typing import Any

from doctor.facts import Facts
from doctor.runners.worker import torch_devices


def loading_job(facts: Facts, task: str | None) -> dict[str, Any]:
    plan, request, quantization = facts.plan, facts.request, facts.plan.quantization
    return {
        "task": task,
        "trust_remote_code": request.trust_remote_code,
        "devices": torch_devices(plan),
        "dtype": plan.dtype,
        "names_dtype": request.dtype != "auto",
        "attention": None if request.attention == "auto" else request.attention,
        "quantize": quantization.method if quantization and quantization.at_load else None,
        "double_quant": bool(quantization and quantization.double_quant),
    }
