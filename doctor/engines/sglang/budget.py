"""SGLang's budget: a fraction of each GPU holds the weights and the cache, and the rest is kept for activations."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from doctor.engines.common import loading, paged
from doctor.engines.common.models import rank_of
from doctor.engines.common.paged import Share
from doctor.engines.objections import caution, refusal
from doctor.engines.parts import Choices, Memory, Placement
from doctor.engines.sglang.behaviour import SglangDeploy
from doctor.engines.sglang.reserve import static_fraction
from doctor.facts import Finding
from doctor.facts.base import GIB, size
from doctor.facts.plan import MemoryBudget
from doctor.memory import overhead
from doctor.memory.budget import budget

SLIDING_SHARE, SLIDING_SHARE_WITH_COMPRESSION = 0.8, 0.1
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
        doubts=(*paged.doubts(deploy, choices, _layout(deploy)), *loading.doubts(deploy.options)),
        when_short="SGLang will start, and refuse sequences that its cache cannot hold.",
        host_ram_bytes=host_ram_bytes,
        offloaded_bytes=round(sum(share.offloaded for share in shares)),
        assumptions=(f"The cache limits a sequence to about {longest:,} tokens.",) if is_limited else (),
        objections=tuple(_objections(deploy, choices.placement, shares)),
    )


def _layout(deploy: SglangDeploy) -> paged.Layout:
    options, adapters = deploy.options, deploy.companions("adapter")
    return paged.Layout(
        sliding_share=_sliding_share(deploy),
        speculation=options.speculation,
        lora_rank=options.lora_rank or max(map(rank_of, adapters), default=0),
        lora_slots=options.lora_slots if adapters or options.lora else 0,
        offload_gib=options.offload_gib,
    )


def _sliding_share(deploy: SglangDeploy) -> float | None:
    shape, options = deploy.shape, deploy.options
    if shape is None or options.uniform_cache or not ("full" in shape.layers or shape.compression):
        return None
    if not any(fnmatchcase(shape.model_type, glob) for glob in deploy.behaviour.sliding_pools):
        return None
    return options.sliding_share or (SLIDING_SHARE_WITH_COMPRESSION if shape.compression else SLIDING_SHARE)


def _budget(deploy: SglangDeploy, choices: Choices, share: Share) -> MemoryBudget:
    placement, tokens = choices.placement, choices.lengths.total
    runtime = overhead.cuda_context(share.gpu) + (overhead.libraries(share.gpu, True) / 2 if placement.uses_nccl else 0)
    kept = max(share.free - runtime, 0) * (1 - static_fraction(deploy, placement, share.total)) if share.gpu else 0
    states = _states(deploy, share, share.free - share.weights - runtime - kept)
    return budget(
        share.gpu,
        available=share.free,
        weights=share.weights,
        cache=share.cache,
        tokens=tokens,
        sequences=1,
        overhead={"runtime": runtime, "kept for activations": kept, "recurrent states": states},
        uncertainty=runtime / 2 + 0.01 * share.weights,
        context_limit=choices.lengths.limit,
        held=share.free - kept if share.gpu else None,
        reclaimable=share.cache.of_sequence(tokens),
    )


def _states(deploy: SglangDeploy, share: Share, left: float) -> float:
    """Gives the pool for a hybrid model's recurrent states, out of what the weights leave."""
    options, each = deploy.options, share.cache.state_bytes
    if not (each and deploy.behaviour.shares_memory_with_states):
        return 0
    if slots := options.state_slots or (options.no_prefix_cache and deploy.request.batch_size):
        return each * slots / (options.replicas if options.dp_attention else 1)
    return max(left, 0) * options.state_ratio / (1 + abs(options.state_ratio))


def _objections(deploy: SglangDeploy, placement: Placement, shares: list[Share]) -> Iterator[Finding]:
    least, most = min(shares, key=lambda share: share.free), max(share.free for share in shares)
    checks_balance = deploy.options.checks_balance and not deploy.options.skips_balance
    if placement.split.tensor > 1 and checks_balance and least.free < BALANCE * most:
        summary = f"SGLang refuses unequal GPUs: {least.label} has {size(least.free)} free, and another {size(most)}"
        unequal = refusal(
            "memory.vram", "gpus-are-alike", summary, fix="Choose GPUs that are alike.", subject=least.label
        )
        yield paged.naming_holders(unequal, least, deploy)
    if least.gpu and least.free * (1 - static_fraction(deploy, placement, least.total)) < GIB:
        summary = "--mem-fraction-static leaves under 1 GiB for activations and CUDA graphs"
        tight = caution("memory.vram", "activations-have-room", summary, fix="Lower it.", subject=least.label)
        yield paged.naming_holders(tight, least, deploy)
