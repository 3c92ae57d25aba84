"""vLLM's budget: a share of each GPU, less the weights and the peak of a trial step."""

from collections.abc import Iterator

from msgspec.structs import replace

from doctor.engines import serving
from doctor.engines.deploy import Deploy
from doctor.engines.serving import Share
from doctor.engines.vllm import choices
from doctor.engines.vllm.objections import DEFAULT_LORA_RANK
from doctor.facts import GIB, MIB, Finding, Fix, MemoryBudget, Plan, Shape, counted, failed, size, warned
from doctor.memory import overhead
from doctor.memory.budget import budget
from doctor.memory.weights import DTYPE_BYTES

# The sampler's peak, in bytes for each logit of each sequence. It sorted them until a Triton kernel took over.
SORTING_SAMPLER, TRITON_SAMPLER = 38, 15
GRAPH_BYTES = 1.0 * GIB
EXTENSIBLE_MARGIN = 1.0 * GIB
ENCODER_DOUBT = 1.5 * GIB  # the trial step also encodes the largest image
SMALLEST_CONTEXT_BYTES = 100 * MIB


def _is_extensible(deploy: Deploy) -> bool:
    has_it = deploy.version >= (0, 35) or "--enable-extensible-kv-cache" in deploy.installed.flags
    return bool(deploy.option("extensible_cache", has_it) and not deploy.option("cache_bytes"))


def _utilization(deploy: Deploy) -> float:
    default = 1.0 if _is_extensible(deploy) else 0.92 if deploy.version >= (0, 20) else 0.9
    return deploy.request.gpu_memory_utilization or default


def with_memory(deploy: Deploy, plan: Plan) -> Plan:
    tokens, _, _ = choices.batch_limits(deploy, plan)
    saves_windows = choices.is_v1(deploy, plan) and deploy.version >= (0, 9, 1) and not deploy.option("uniform_cache")
    lora = (deploy.option("lora_rank", DEFAULT_LORA_RANK), deploy.option("lora_slots", 1) * bool(deploy.option("lora")))
    keeps_latents = deploy.version >= (0, 7, 1) and not deploy.is_on("VLLM_MLA_DISABLE")
    slack = tokens if saves_windows else None
    shares = list(serving.shares(deploy, plan, window_slack=slack, keeps_latents=keeps_latents, lora=lora))
    if not shares or deploy.shape is None:
        return plan
    shape = deploy.shape
    memory = [_budget(deploy, plan, shape, share) for share in shares]
    if deploy.option("fits_context"):
        longest = min(each.max_context for each in memory) * 0.9
        plan = replace(plan, max_total_tokens=min(max(int(longest), 256), plan.max_total_tokens))
        memory = [_budget(deploy, plan, shape, share) for share in shares]
    held = min(int(max(each.kv_capacity_bytes, 0) / max(each.kv_bytes, 1)) for each in memory)
    room = f" The cache holds {held:,}." if held else ""
    assumptions = [f"vLLM starts if one sequence of {plan.max_total_tokens:,} tokens fits.{room}"]
    return replace(
        plan,
        memory=tuple(memory),
        memory_doubts=tuple(serving.doubts(deploy, plan)),
        offloaded_bytes=round(sum(share.offloaded for share in shares)),
        objections=(*plan.objections, *_start_up(deploy, plan, shares), *_concurrency(deploy, held)),
        assumptions=tuple(assumptions if memory[0].kv_bytes else ()),
    )


def _budget(deploy: Deploy, plan: Plan, shape: Shape, share: Share) -> MemoryBudget:
    tokens, sequences, _ = choices.batch_limits(deploy, plan)
    element, tensor, extensible = DTYPE_BYTES[plan.dtype], plan.tensor_parallel, _is_extensible(deploy)
    per_logit = TRITON_SAMPLER if deploy.version >= (0, 17) else SORTING_SAMPLER
    samples = share.stage.is_last and not choices.is_pooling(deploy) and share.gpu is not None
    peak = max(overhead.prefill(shape, tokens, element, tensor), samples * per_logit * shape.vocab * sequences)
    counts_graphs = share.gpu and deploy.version >= (0, 20) and not deploy.option("eager")
    parts = {
        "activations": peak + overhead.expert_workspace(shape, tokens, element, tensor),
        "runtime": overhead.libraries(share.gpu, plan.uses_nccl),
        "CUDA graphs": GRAPH_BYTES * min(share.total / (48 * GIB), 1) if counts_graphs else 0,
    }
    doubt = 0.25 * sum(parts.values()) + 0.01 * share.weights + ENCODER_DOUBT * (shape.task == "vision-language")
    usable = share.free - (overhead.cuda_context(share.gpu) if share.gpu else 0)
    available = (
        min(share.total * _utilization(deploy), usable - EXTENSIBLE_MARGIN * extensible) if share.gpu else usable
    )
    if fixed := deploy.option("cache_bytes"):
        available, doubt = min(usable, round(share.weights) + sum(parts.values()) + fixed), 0
    return budget(
        share.gpu,
        available=max(available, 0),
        weights=share.weights,
        cache=share.cache,
        tokens=plan.max_total_tokens,
        sequences=1,
        overhead=parts,
        uncertainty=doubt,
        context_limit=plan.context_limit,
    )


def _start_up(deploy: Deploy, plan: Plan, shares: list[Share]) -> Iterator[Finding]:
    """It wants its whole share to be free, however small the model, and after its own CUDA context exists."""
    on_gpus = [share for share in shares if share.gpu]
    if not on_gpus or _is_extensible(deploy) or deploy.version < (0, 9, 1) or not choices.is_v1(deploy, plan):
        return
    utilization = _utilization(deploy)
    share = min(on_gpus, key=lambda share: share.free - share.total * utilization)
    left = share.free - share.total * utilization
    if left < overhead.cuda_context(share.gpu):
        yield (failed if left < SMALLEST_CONTEXT_BYTES else warned)(
            f"vLLM wants {utilization:.0%} of {share.label} to be free at start-up"
            f" ({size(share.total * utilization)}), beside its CUDA context, and {size(share.free)} is",
            fix=Fix("Lower --gpu-memory-utilization."),
            id="memory.vram",
            subject=share.label,
        )


def _concurrency(deploy: Deploy, held: int) -> Iterator[Finding]:
    """In a launch command, --max-num-seqs is a ceiling rather than a need."""
    wanted = deploy.request.batch_size
    if wanted and not deploy.request.launch and 0 < held < wanted:
        summary = f"The cache holds {counted(held, 'sequence')} of the full length, not {wanted:,}: the rest will wait"
        yield warned(summary, id="memory.vram")
