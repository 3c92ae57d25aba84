"""The kernels from other packages that transformers will run."""

from collections.abc import Iterator

from doctor.engines.common.probes import QUANTIZATION, attention_name, attention_probe, launches, packed_method
from doctor.engines.probe import Probe
from doctor.facts.plan import Plan

FLASH_MODULES = {"flash_attention_2": "flash_attn", "flash_attention_3": "flash_attn_interface"}


def kernel_probes(plan: Plan) -> Iterator[Probe]:
    if module := FLASH_MODULES.get(attention_name(plan)):
        yield attention_probe(plan, "attention.flash", module=module)
    if packed_method(plan) == "awq" and launches(plan, "awq_ext"):
        yield Probe("awq", QUANTIZATION, "quantized.awq", {"function": "awq_ext.gemm_forward_cuda"})
