"""The kernels that TGI will run, called as the server's layers/attention/cuda.py calls them."""

from collections.abc import Iterator

from doctor.engines.common.probes import LAYERS, attention_name, attention_probe, launches
from doctor.engines.probe import Probe
from doctor.facts.plan import Plan

FLASHDECODING_PAGE_TOKENS = 256


def kernel_probes(plan: Plan) -> Iterator[Probe]:
    name = attention_name(plan)
    if name == "flashinfer":
        yield attention_probe(plan, "paged.flashinfer", page=1)
    elif name == "flash_attention_1":
        yield attention_probe(plan, "flash_modules.first")
    elif name == "flash_attention_2":
        yield attention_probe(plan, "flash_modules.second")
    elif name == "flashdecoding":
        yield attention_probe(plan, "flash_modules.second", page=FLASHDECODING_PAGE_TOKENS)
    if launches(plan, "rotary_emb"):
        yield Probe("rotary_emb", LAYERS, "layers.rotary", {"module": "rotary_emb"})
    if launches(plan, "dropout_layer_norm"):
        yield Probe("dropout_layer_norm", LAYERS, "layers.norm", {"module": "dropout_layer_norm"})
