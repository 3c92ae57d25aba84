"""SGLang's budget: a fraction of each GPU holds the weights and the cache, and the rest is kept for activations."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from doctor.engines.common import loading, paged
from doctor.engines.common.models import rank_of
from doctor.engines.common.paged import Share
from doctor.engines.objections import caution, refusal
from doctor.engines.parts import Choices, Memory, Placement
from doctor.engines.sglang.behaviour import SglangDeploy
from doctor.facts import GIB, MIB, Finding, MemoryBudget, size
from doctor.memory import overhead
from doctor.memory.budget import budget


class Steps(NamedTuple):
    """The defaults for GPUs of up to some size."""

    below_gib: float
    chunk_tokens: int
    graph_batch: int
    graph_batch_from_four_gpus: int


STEPS = (
    Steps(20, 2048, 8, 8),
    Steps(35, 2048, 16, 80),
    Steps(60, 4096, 32, 160),
    Steps(160, 8192, 256, 512),
    Steps(math.inf, 16384, 512, 512),
)
# What it keeps out of the fraction, in MiB.
RESERVE_BASE, RESERVE_PER_TOKEN, RESERVE_PER_GRAPH, RESERVE_PER_GPU = 512, 1.5, 2, 128
RESERVE_ON_LARGE_GPUS, LARGE_GPU_BYTES = 10240, 60 * GIB
RESERVE_FOR_SPECULATION, RESERVE_BY_SPECULATION = 2048, {None: 0, "NGRAM": 0, "STANDALONE": 6144}
FEWEST_RESERVED_TOKENS = 2048
VISION_SHARE = 0.95
BALANCE = 0.9


def memory(deploy: SglangDeploy, choices: Choices) -> Memory:
    host_ram_bytes = paged.PROCESS_BYTES * choices.placement.gpus_needed
    shares = paged.shares(deploy, choices, _layout(deploy))
    if not shares:
        return Memory(host_ram_bytes=host_ram_bytes)
    budgets = tuple(_budget(deploy, choices, share) for share in shares)
    longest = min(each.max_context for each in budgets)
    is_limited = not deploy.request.max_total_tokens and 0 < longest < choices.lengths.total
    return Memory(
        budgets=budgets,
        doubts=(*paged.doubts(deploy, choices, deploy.options.speculation), *loading.doubts(deploy.options)),
        when_short="SGLang will start, and refuse sequences that its cache cannot hold.",
        host_ram_bytes=host_ram_bytes,
        offloaded_bytes=round(sum(share.offloaded for share in shares)),
        assumptions=(f"The cache limits a sequence to about {longest:,} tokens.",) if is_limited else (),
        objections=tuple(_objections(deploy, choices.placement, shares)),
    )


def _layout(deploy: SglangDeploy) -> paged.Layout:
    options, adapters = deploy.options, deploy.companions("adapter")
    return paged.Layout(
        lora_rank=options.lora_rank or max(map(rank_of, adapters), default=0),
        lora_slots=options.lora_slots if adapters or options.lora else 0,
        offload_gib=options.offload_gib,
    )


def _fraction(deploy: SglangDeploy, placement: Placement, share: Share) -> float:
    if deploy.request.gpu_memory_utilization:
        return deploy.request.gpu_memory_utilization
    if not deploy.behaviour.reserve_follows_gpu:
        return {1: 0.88, 2: 0.87, 3: 0.87}.get(placement.split.tensor, 0.85)
    fraction = max(1 - _reserve_mib(deploy, placement, share) * MIB / share.total, 0)
    return fraction * VISION_SHARE if deploy.shape and deploy.shape.task == "vision-language" else fraction


def _reserve_mib(deploy: SglangDeploy, placement: Placement, share: Share) -> float:
    options = deploy.options
    steps = next(row for row in STEPS if share.total < row.below_gib * GIB)
    chunk = steps.chunk_tokens if options.chunk_tokens is None else options.chunk_tokens
    tokens = max(chunk if chunk > 0 else options.prefill_tokens, FEWEST_RESERVED_TOKENS)
    graphs = options.graph_batch or (
        steps.graph_batch if placement.split.tensor < 4 else steps.graph_batch_from_four_gpus
    )
    reserve = (
        RESERVE_BASE + RESERVE_PER_TOKEN * tokens + RESERVE_PER_GRAPH * graphs + RESERVE_PER_GPU * placement.gpus_needed
    )
    if share.total > LARGE_GPU_BYTES:
        reserve = max(reserve, RESERVE_ON_LARGE_GPUS)
    if deploy.behaviour.reserves_for_speculation:
        reserve += RESERVE_BY_SPECULATION.get(options.speculation, RESERVE_FOR_SPECULATION)
    return reserve


def _budget(deploy: SglangDeploy, choices: Choices, share: Share) -> MemoryBudget:
    placement, tokens = choices.placement, choices.lengths.total
    runtime = overhead.cuda_context(share.gpu) + (overhead.libraries(share.gpu, True) / 2 if placement.uses_nccl else 0)
    kept = max(share.free - runtime, 0) * (1 - _fraction(deploy, placement, share)) if share.gpu else 0
    return budget(
        share.gpu,
        available=share.free,
        weights=share.weights,
        cache=share.cache,
        tokens=tokens,
        sequences=1,
        overhead={"runtime": runtime, "kept for activations": kept},
        uncertainty=runtime / 2 + 0.01 * share.weights,
        context_limit=choices.lengths.limit,
        yielding=share.cache.of_sequence(tokens),
    )


def _objections(deploy: SglangDeploy, placement: Placement, shares: list[Share]) -> Iterator[Finding]:
    least, most = min(shares, key=lambda share: share.free), max(share.free for share in shares)
    checks_balance = deploy.options.checks_balance and not deploy.options.skips_balance
    if placement.split.tensor > 1 and checks_balance and least.free < BALANCE * most:
        summary = f"SGLang refuses unequal GPUs: {least.label} has {size(least.free)} free, and another {size(most)}"
        unequal = refusal(
            "memory.vram", "gpus-are-alike", summary, fix="Choose GPUs that are alike.", subject=least.label
        )
        yield paged.naming_holders(unequal, least, deploy)
    if least.gpu and least.free * (1 - _fraction(deploy, placement, least)) < GIB:
        summary = "--mem-fraction-static leaves under 1 GiB for activations and CUDA graphs"
        tight = caution("memory.vram", "activations-have-room", summary, fix="Lower it.", subject=least.label)
        yield paged.naming_holders(tight, least, deploy)
