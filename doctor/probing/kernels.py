"""Which kernels a plan will use, and their probes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from doctor.facts import Facts, Plan, ProbeResults, weakest
from doctor.probing.peers import probe_peers
from doctor.probing.rehearsal import NOT_PROVEN, rehearse
from doctor.probing.worker import DEFAULT_SECONDS, Worker, torch_devices

DEFAULT_HEAD_DIM = 64
SDPA_BACKENDS = {"flash": "FLASH_ATTENTION", "efficient": "EFFICIENT_ATTENTION", "cuDNN": "CUDNN_ATTENTION"}
# By a pattern for the library that the plan launches: the probe's name, its kind and its options.
EXTENSIONS: tuple[tuple[str, str, str, dict[str, Any]], ...] = (
    ("rotary_emb", "rotary_emb", "layers.rotary", {"module": "rotary_emb"}),
    ("dropout_layer_norm", "dropout_layer_norm", "layers.norm", {"module": "dropout_layer_norm"}),
    ("vllm/_C", "vLLM's rotary embedding", "layers.rotary", {"module": "vllm._custom_ops"}),
    ("vllm/_C", "vLLM's RMS norm", "layers.norm", {"module": "vllm._custom_ops"}),
    ("sgl_kernel/", "SGLang's RMS norm", "layers.norm", {"module": "sgl_kernel"}),
)


class Probe(NamedTuple):
    name: str
    owner: str
    kind: str
    options: dict[str, Any] = {}


def probe_kernels(facts: Facts, worker: Worker) -> ProbeResults:
    plan = facts.plan
    if not plan.uses_torch:
        return ProbeResults(not_checked=(f"{plan.engine}'s kernels cannot be run one by one.",))
    timeout, devices = facts.request.timeout or DEFAULT_SECONDS, torch_devices(plan)
    if failure := worker.run({"job": "startup", "devices": devices}, "starting Python", timeout).failure:
        return ProbeResults(failure=failure)
    probes = [
        Probe(f"{plan.dtype} matmul", "dtype.supported", "layers.matmul"),
        *_attention(plan),
        *_quantization(plan),
    ]
    probes += _extensions(plan)
    head_dim = (facts.shape and not facts.shape.latent_dim and facts.shape.head_dim) or DEFAULT_HEAD_DIM
    results = [
        worker.probe(
            probe.name,
            probe.owner,
            {"kind": probe.kind, "device": device, "dtype": plan.dtype, "head_dim": head_dim, **probe.options},
            timeout,
        )
        for device in devices
        for probe in probes
    ]
    if len(devices) > 1 and all(result.healthy for result in results):
        results += probe_peers(facts, devices, worker)
    rehearsal = rehearse(facts, worker) if all(result.healthy for result in results) else None
    unproven = [NOT_PROVEN] if rehearsal and rehearsal.used and facts.request.depth == "probe" else []
    return ProbeResults(kernels=tuple(results), rehearsal=rehearsal, not_checked=(*_unprobed(plan, probes), *unproven))


def _unprobed(plan: Plan, probes: list[Probe]) -> Iterator[str]:
    owners = {probe.owner for probe in probes}
    kernels = {"attention.supported": plan.attention and plan.attention.name, "quant.supported": _packed_method(plan)}
    for owner, name in kernels.items():
        if name and owner not in owners:
            yield f"No probe runs the {name} kernels by themselves."


def _launches(plan: Plan, prefix: str) -> bool:
    return any(name.startswith(prefix) for name in plan.launched)


def _has_vllm_operators(plan: Plan) -> bool:
    """An engine that brings its own rotary kernel borrows only vLLM's attention."""
    return plan.device != "cpu" and _launches(plan, "vllm/_C") and not _launches(plan, "rotary_emb")


def _attention(plan: Plan) -> Iterator[Probe]:
    name, owner = plan.attention.name if plan.attention else "", "attention.supported"
    if name in ("sdpa", "eager", "xformers", "flashinfer"):
        yield Probe(name, owner, f"attention.{name}")
    for title, backend in SDPA_BACKENDS.items() if name == "sdpa" and plan.device == "cuda" else ():
        yield Probe(f"sdpa ({title})", owner, "attention.sdpa", {"backend": backend})
    if name.startswith("flash_attention") and _launches(plan, "vllm/vllm_flash_attn"):
        yield Probe(name, owner, "attention.vllm_flash", {"version": int(name[-1])})
    elif name in ("flash_attention_2", "flashdecoding"):
        yield Probe(name, owner, "attention.flash", {"module": "flash_attn"})
    elif name == "flash_attention_3":
        yield Probe(name, owner, "attention.flash", {"module": "flash_attn_interface"})


def _packed_method(plan: Plan) -> str | None:
    quantization = plan.quantization
    return quantization.method if quantization and not (quantization.dequantized_because or plan.bitsandbytes) else None


def _quantization(plan: Plan) -> Iterator[Probe]:
    method, owner = _packed_method(plan), "quant.supported"
    if plan.quantization and plan.bitsandbytes:
        options = {"method": plan.quantization.method, "double_quant": plan.quantization.double_quant}
        yield Probe(f"bitsandbytes {plan.quantization.method}", "bitsandbytes.build", "quantized.bitsandbytes", options)
    elif method == "fp8" and weakest(plan.gpus).has_fp8:
        yield Probe("fp8 matmul", owner, "quantized.fp8")
    elif method == "awq" and _launches(plan, "awq_ext"):
        yield Probe("awq", owner, "quantized.awq", {"function": "awq_ext.gemm_forward_cuda"})
    elif method in ("awq", "gptq") and _has_vllm_operators(plan):
        yield Probe(method, owner, f"quantized.{method}", {"function": "vllm._custom_ops.awq_gemm"})


def _extensions(plan: Plan) -> Iterator[Probe]:
    for prefix, name, kind, options in EXTENSIONS:
        if _has_vllm_operators(plan) if prefix == "vllm/_C" else _launches(plan, prefix):
            yield Probe(name, "gpu.kernels", kind, options)
    if plan.compiles and plan.compiles.certain:
        yield Probe("a Triton kernel", "triton.toolchain", "compiled.add")
