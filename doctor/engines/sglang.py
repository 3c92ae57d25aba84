"""SGLang. Rules are from its source at 0.5.3 and 1.0.1."""

from collections.abc import Iterator

from msgspec.structs import replace

from doctor.engines import rules, serving
from doctor.engines.base import Engine
from doctor.engines.deploy import AMPERE, Deploy, weakest
from doctor.engines.loading import with_libraries
from doctor.engines.rules import FLASH, SIXTEEN_BITS, refusal
from doctor.engines.serving import Share
from doctor.facts import (
    GIB,
    MIB,
    Attention,
    Compiles,
    Finding,
    Fix,
    Limits,
    MemoryBudget,
    Plan,
    dotted,
    failed,
    size,
    warned,
)
from doctor.memory import overhead
from doctor.memory.budget import budget

AT_LOAD = ("fp8", "nf4", "w8a8_fp8")
OLDEST_GPU = (7, 5)
FLOORS = {"awq": (7, 5), "gptq": (6, 0), "awq_marlin": AMPERE, "gptq_marlin": AMPERE, "fp8": AMPERE, "mxfp4": AMPERE}
ATTENTION = {
    "flash_attention_3": replace(FLASH, devices=("cuda",)),
    "flashinfer": Limits(devices=("cuda",), min_capability=OLDEST_GPU, dtypes=SIXTEEN_BITS),
}
OWN_MODEL_TYPES = ("chatglm", "dbrx", "exaone", "deepseek_vl_v2", "kimi_vl", "internvl_chat")
# By the GiB that a GPU has less than: the prefill chunk, and the largest CUDA graph under and from four GPUs.
STEP_SIZES = ((20, 2048, 8, 8), (35, 2048, 16, 80), (60, 4096, 32, 160), (160, 8192, 256, 512), (1e9, 16384, 512, 512))
BALANCE = 0.9


class Sglang(Engine):
    name = module = script = "sglang"
    newest = (1, 0, 1)
    savings = (
        tuple({"gpu_memory_utilization": share} for share in (0.7, 0.8, 0.85, 0.9)),
        serving.FP8_CACHE,
        ({"quantize": "fp8"},),
    )

    def plan(self, deploy: Deploy) -> Plan:
        request = deploy.request
        tensor = request.num_shard or 1
        shares_gpus = deploy.option("dp_attention")
        world = tensor * deploy.option("pipeline", 1) * (1 if shares_gpus else deploy.option("replicas", 1))
        plan = self.outline(deploy, deploy.device(serves_on_cpu=False), -(-world // deploy.option("nodes", 1)), tensor)
        tokens = request.max_total_tokens or plan.context_limit or 2048
        method = request.quantize if "marlin" in (request.quantize or "") else deploy.stored_method or request.quantize
        may_exceed = deploy.is_on("SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN")
        plan = replace(
            plan,
            attention_parallel=max(tensor // deploy.option("replicas", 1), 1) if shares_gpus else tensor,
            implied={"load_format": "bitsandbytes"} if request.quantize == "nf4" else {},
            uses_nccl=plan.gpus_needed > 1,
            dtype=_dtype(deploy, plan),
            quantization=rules.quantization_of(deploy, AT_LOAD, Limits(min_capability=FLOORS.get(method or ""))),
            attention=_attention(deploy, plan),
            kv_cache_dtype=serving.cache_dtype(deploy),
            compiles=None if plan.device == "cpu" else Compiles("its cache and attention kernels"),
            max_total_tokens=tokens,
            max_input_tokens=request.max_input_tokens or tokens,
            context_enforced=plan.context_enforced or not may_exceed,
            host_ram_bytes=serving.PROCESS_BYTES * plan.gpus_needed,
        )
        plan = with_libraries(plan, deploy, _launched(plan))
        requirements = tuple(serving.requirements(plan, deploy.stack))
        return _with_memory(
            deploy, replace(plan, requirements=requirements, objections=tuple(_objections(deploy, plan)))
        )


def _dtype(deploy: Deploy, plan: Plan) -> str:
    if weakest(plan.gpus) < AMPERE:
        return "float16"  # whatever was asked for
    if deploy.request.dtype != "auto":
        return deploy.request.dtype
    if deploy.shape and deploy.shape.dtype != "float32":
        return deploy.shape.dtype
    return "bfloat16" if deploy.shape and deploy.shape.model_type.startswith("gemma") else "float16"


def _attention(deploy: Deploy, plan: Plan) -> Attention:
    name = deploy.request.attention
    if name == "auto" and plan.device == "cuda" and weakest(plan.gpus)[0] == 9 and deploy.version >= (0, 4, 6):
        name = "flash_attention_3"
    elif name == "auto":
        has_flashinfer = "flashinfer-python" in deploy.stack.packages or "sglang" not in deploy.stack.engines
        suits = plan.device == "cuda" and has_flashinfer and not (deploy.shape and deploy.shape.latent_dim)
        name = "flashinfer" if suits else "sdpa" if plan.device == "cpu" else "triton"
    return Attention(name, ATTENTION.get(name, Limits()))


def _launched(plan: Plan) -> Iterator[str]:
    yield "sgl_kernel/common_ops*"
    yield f"sgl_kernel/sm{90 if weakest(plan.gpus) == (9, 0) else 100}/common_ops*"
    if plan.attention and plan.attention.name in ATTENTION:
        yield "flashinfer/*" if plan.attention.name == "flashinfer" else "sgl_kernel/flash_ops*"


def _objections(deploy: Deploy, plan: Plan) -> Iterator[Finding]:
    yield from rules.length_objections(deploy)
    yield from rules.model_objections(deploy, AT_LOAD, OWN_MODEL_TYPES)
    groups = deploy.option("expert_ways", 1)
    yield from rules.shard_objections(deploy, plan, replicates_kv_heads=True, expert_groups=groups)
    if deploy.request.launch and deploy.request.quantize == "nf4" and deploy.option("load_format") != "bitsandbytes":
        yield warned("bitsandbytes also needs --load-format bitsandbytes", id="quant.supported")
    yield from rules.adapter_objections(deploy, deploy.option("lora_rank"))
    yield from serving.flashinfer_objections(deploy, plan)
    if (capability := weakest(plan.gpus)) < OLDEST_GPU:
        summary = f"SGLang needs compute capability {dotted(OLDEST_GPU)}, and this GPU has {dotted(capability)}"
        yield refusal("gpu.kernels", summary, fix="Use a newer GPU, or llama.cpp or transformers.")
    elif deploy.request.dtype not in ("auto", plan.dtype):
        summary = f"SGLang replaces {deploy.request.dtype} with float16 below compute capability 8.0"
        yield warned(summary, id="dtype.supported")
    if deploy.option("pool_tokens", plan.max_total_tokens) < plan.max_total_tokens:
        summary = f"--max-total-tokens is the whole cache, and is below the context of {plan.max_total_tokens:,}"
        yield warned(summary, fix=Fix("Raise it, or lower --context-length."), id="engine.flags")


def _fraction(deploy: Deploy, plan: Plan, share: Share) -> float:
    """Of the GPU, for the weights and the cache. The rest is kept for activations and CUDA graphs."""
    if deploy.request.gpu_memory_utilization:
        return deploy.request.gpu_memory_utilization
    if deploy.version < (0, 4, 8):
        return 0.88 if plan.tensor_parallel == 1 else 0.87 if plan.tensor_parallel < 4 else 0.85
    _, chunk, *graphs = next(row for row in STEP_SIZES if share.total < row[0] * GIB)
    chunk = deploy.option("chunk_tokens", chunk)
    reserve = 512 + 1.5 * max(chunk if chunk > 0 else deploy.option("prefill_tokens", 16384), 2048)
    reserve += 2 * deploy.option("graph_batch", graphs[plan.tensor_parallel >= 4]) + 128 * plan.gpus_needed
    reserve = max(reserve, 10240 if share.total > 60 * GIB else 0)
    if deploy.version < (1,):
        reserve += {"NGRAM": 0, "STANDALONE": 6144}.get(deploy.option("speculation", "NGRAM"), 2048)
    for_images = 0.95 if deploy.shape and deploy.shape.task == "vision-language" else 1
    return float(max(1 - reserve * MIB / share.total, 0) * for_images)


def _with_memory(deploy: Deploy, plan: Plan) -> Plan:
    adapters = deploy.companions("adapter")
    rank = deploy.option("lora_rank") or max(map(rules.rank_of, adapters), default=0)
    lora = (rank, deploy.option("lora_slots", 8) if adapters or deploy.option("lora") else 0)
    shares = list(serving.shares(deploy, plan, lora=lora))
    if not shares:
        return plan
    memory = [_budget(deploy, plan, share) for share in shares]
    longest = min(each.max_context for each in memory)
    if not deploy.request.max_total_tokens and 0 < longest < plan.max_total_tokens:
        plan = replace(plan, assumptions=(f"The cache limits a sequence to about {longest:,} tokens.",))
    return replace(
        plan,
        memory=tuple(memory),
        when_short="SGLang will start, and refuse sequences that its cache cannot hold.",
        memory_doubts=tuple(serving.doubts(deploy, plan)),
        offloaded_bytes=round(sum(share.offloaded for share in shares)),
        objections=(*plan.objections, *_memory_objections(deploy, plan, shares)),
    )


def _budget(deploy: Deploy, plan: Plan, share: Share) -> MemoryBudget:
    runtime = overhead.cuda_context(share.gpu) + (overhead.libraries(share.gpu, True) / 2 if plan.uses_nccl else 0)
    kept = max(share.free - runtime, 0) * (1 - _fraction(deploy, plan, share)) if share.gpu else 0
    return budget(
        share.gpu,
        available=share.free,
        weights=share.weights,
        cache=share.cache,
        tokens=plan.max_total_tokens,
        sequences=1,
        overhead={"runtime": runtime, "kept for activations": kept},
        uncertainty=runtime / 2 + 0.01 * share.weights,
        context_limit=plan.context_limit,
        yielding=share.cache.of_sequence(plan.max_total_tokens),
    )


def _memory_objections(deploy: Deploy, plan: Plan, shares: list[Share]) -> Iterator[Finding]:
    least, most = min(shares, key=lambda share: share.free), max(share.free for share in shares)
    checks_balance = deploy.is_on("SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK", default=True)
    checks_balance = checks_balance and not deploy.is_on("SGL_DISABLE_TP_MEMORY_INBALANCE_CHECK")
    if plan.tensor_parallel > 1 and checks_balance and least.free < BALANCE * most:
        summary = f"SGLang refuses unequal GPUs: {least.label} has {size(least.free)} free, and another {size(most)}"
        yield failed(summary, fix=Fix("Choose GPUs that are alike."), id="memory.vram", subject=least.label)
    if least.gpu and least.free * (1 - _fraction(deploy, plan, least)) < GIB:
        summary = "--mem-fraction-static leaves under 1 GiB for activations and CUDA graphs"
        yield warned(summary, fix=Fix("Lower it."), id="memory.vram", subject=least.label)
