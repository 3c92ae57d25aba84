"""Text Generation Inference. Rules are from its source at 0.9.2, 2.2.0 and 3.3.7, and from its issues."""

from collections.abc import Iterator

from msgspec.structs import replace

from doctor.engines import rules, serving
from doctor.engines.base import Engine
from doctor.engines.deploy import AMPERE, Deploy, weakest
from doctor.engines.loading import with_libraries
from doctor.engines.tgi import choices
from doctor.engines.tgi.objections import objections
from doctor.facts import Compiles, Limits, MemoryBudget, Plan
from doctor.memory import overhead
from doctor.memory.budget import budget
from doctor.memory.weights import DTYPE_BYTES

FLOORS = {"marlin": AMPERE, "exl2": AMPERE, "fp8": AMPERE, "fbgemm_fp8": AMPERE}
ATTENTION_LIBRARIES = {
    "flash_attention_1": "flash_attn_cuda.*",
    "flash_attention_2": "flash_attn_2_cuda.*",
    "flashdecoding": "flash_attn_2_cuda.*",
    "flashinfer": "flashinfer/*",
}
LAYER_KERNELS = ("rotary_emb.*", "dropout_layer_norm.*", "vllm/_C.*", "attention_kernels/*")


class Tgi(Engine):
    name = "tgi"
    module = "text_generation_server"
    program = "text-generation-launcher"
    script = "text-generation-server"
    newest = (3, 3, 7)
    savings = (serving.FP8_CACHE, tuple({"quantize": method} for method in ("fp8", "int8", "nf4")))

    def plan(self, deploy: Deploy) -> Plan:
        method = deploy.stored_method or deploy.request.quantize
        device = deploy.device(serves_on_cpu=method is None and (deploy.request.num_shard or 1) == 1)
        device = "cpu" if device == "mps" else device
        shards = choices.shards(deploy, device)
        plan = self.outline(deploy, device, shards, shards)
        limits = Limits(devices=rules.GPUS, min_capability=FLOORS.get(method or ""))
        total, prompt, _ = choices.lengths(deploy, plan)
        plan = replace(
            plan,
            uses_nccl=plan.gpus_needed > 1,
            dtype=choices.dtype(deploy, plan),
            quantization=rules.quantization_of(deploy, choices.AT_LOAD, limits),
            attention=choices.attention(deploy, plan),
            kv_cache_dtype=serving.cache_dtype(deploy),
            max_total_tokens=total,
            max_input_tokens=prompt,
            implied={"max_input_tokens": prompt} if deploy.request.max_total_tokens else {},
            host_ram_bytes=serving.PROCESS_BYTES * plan.gpus_needed,
        )
        plan = with_libraries(replace(plan, compiles=_compiles(deploy, plan)), deploy, _launched(deploy, plan))
        requirements = tuple(serving.requirements(plan, deploy.stack))
        return _with_memory(
            deploy, replace(plan, requirements=requirements, objections=tuple(objections(deploy, plan)))
        )


def _uses_exllama(deploy: Deploy, plan: Plan) -> bool:
    """Before 1.1 it did not ask which GPU it had (text-generation-inference#986)."""
    suits = weakest(plan.gpus) >= AMPERE or deploy.version < (1, 1)
    return suits and deploy.version >= (0, 9, 4) and not deploy.is_on("DISABLE_EXLLAMA")


def _compiles(deploy: Deploy, plan: Plan) -> Compiles | None:
    if plan.device == "cpu":
        return None
    if plan.quantization and plan.quantization.method == "gptq":
        return Compiles("its GPTQ kernel", certain=not _uses_exllama(deploy, plan) or deploy.version < (2,))
    if deploy.shape and deploy.shape.experts:
        return Compiles("its kernels for experts")
    return Compiles("its batching kernels") if deploy.version >= (2, 4) else None


def _launched(deploy: Deploy, plan: Plan) -> Iterator[str]:
    if plan.attention and plan.attention.name in ATTENTION_LIBRARIES:
        yield ATTENTION_LIBRARIES[plan.attention.name]
        yield from LAYER_KERNELS
    method = plan.quantization.method if plan.quantization else None
    if method == "exl2" or (method == "gptq" and _uses_exllama(deploy, plan)):
        yield "exllama_kernels.*" if deploy.version < (1, 2) else "exllamav2_kernels.*"
    if method in ("gptq", "awq", "marlin", "fp8") and weakest(plan.gpus) >= AMPERE:
        yield "marlin_kernels/*"
    yield from {"awq": ["awq_inference_engine.*"], "eetq": ["EETQ.*"]}.get(method or "", ())


def _with_memory(deploy: Deploy, plan: Plan) -> Plan:
    shape = deploy.shape
    adapters = deploy.companions("adapter")
    lora = (max(map(rules.rank_of, adapters), default=0), len(adapters))
    shares = list(serving.shares(deploy, plan, keeps_latents=deploy.version >= (3, 1, 1), lora=lora))
    if shape is None or not shares:
        return plan
    element, prefill = DTYPE_BYTES[plan.dtype], choices.lengths(deploy, plan)[2]
    # Until 3.0 the warm-up keeps the logits of every prompt token, and their softmax.
    logits = 2 * prefill * shape.vocab * element if deploy.version < (3,) else 0
    activations = overhead.prefill(shape, prefill, element, plan.tensor_parallel) + logits
    fraction = deploy.request.gpu_memory_utilization or 1.0
    fraction *= choices.wiggle_room(deploy)
    infers_length = deploy.version >= (3,) and not deploy.request.max_total_tokens

    def budgets(tokens: int) -> Iterator[MemoryBudget]:
        for share in shares:
            runtime = overhead.cuda_context(share.gpu) + overhead.libraries(share.gpu, plan.uses_nccl)
            yield budget(
                share.gpu,
                available=max(share.free - (share.total * (1 - fraction) if share.gpu else 0), 0),
                weights=share.weights,
                cache=share.cache,
                tokens=tokens,
                sequences=1,
                overhead={"activations": activations, "runtime": runtime},
                uncertainty=(activations + runtime) / 3 + 0.01 * share.weights,
                context_limit=plan.context_limit,
            )

    tokens = plan.max_total_tokens
    if infers_length:  # it takes what the cache holds, so only its warm-up must fit
        tokens = min(prefill, tokens)
        longest = max(min(each.max_context for each in budgets(tokens)), tokens)
        assumption = f"TGI will take the length from its cache: about {longest:,} tokens."
        plan = replace(plan, max_total_tokens=tokens, max_input_tokens=tokens - 1, assumptions=(assumption,))
    if deploy.version < (1,):  # later releases treat it as a ceiling
        tokens = max(tokens, deploy.option("batch_tokens", 0))
    return replace(plan, memory=tuple(budgets(tokens)), memory_doubts=tuple(serving.doubts(deploy, plan)))
