"""The fraction of each GPU that SGLang gives to the weights and the cache, when it is not told."""

import math

from doctor.engines.parts import Placement
from doctor.engines.sglang.behaviour import SglangDeploy, Steps
from doctor.facts.base import GIB, MIB

# What it keeps out of the fraction, in MiB.
BASE, PER_TOKEN, PER_GRAPH, PER_GPU = 512, 1.5, 2, 128
PER_GRAPH_AND_REPLICA, PER_LARGE_GRAPH_AND_REPLICA, LARGE_GRAPH_BATCH = 3, 4.5, 300
PER_PREFILL_GRAPH, FOR_LATENT_PREFILL_GRAPHS = 8, 1536
ON_LARGE_GPUS, LARGE_GPU_BYTES = 10240, 60 * GIB
FOR_SPECULATION, BY_SPECULATION = 2048, {None: 0, "NGRAM": 0, "STANDALONE": 6144}
FEWEST_TOKENS = 2048
VISION_SHARE = 0.95


def static_fraction(deploy: SglangDeploy, placement: Placement, total_bytes: int) -> float:
    if deploy.request.gpu_memory_utilization:
        return deploy.request.gpu_memory_utilization
    if not deploy.behaviour.reserve_follows_gpu:
        return {1: 0.88, 2: 0.87, 3: 0.87}.get(placement.split.tensor, 0.85)
    fraction = max(1 - _reserve_mib(deploy, placement, total_bytes) * MIB / total_bytes, 0)
    return fraction * VISION_SHARE if deploy.shape and deploy.shape.task == "vision-language" else fraction


def _reserve_mib(deploy: SglangDeploy, placement: Placement, total_bytes: int) -> float:
    options = deploy.options
    steps = next(row for row in deploy.behaviour.steps if total_bytes < row.below_gib * GIB)
    chunk = steps.chunk_tokens if options.chunk_tokens is None else options.chunk_tokens
    tokens = max(chunk if chunk > 0 else options.prefill_tokens, FEWEST_TOKENS)
    graphs = _for_decode_graphs(deploy, placement, steps) + _for_prefill_graphs(deploy, tokens)
    reserve = BASE + PER_TOKEN * tokens + graphs + PER_GPU * placement.gpus_needed
    if total_bytes > LARGE_GPU_BYTES:
        reserve = max(reserve, ON_LARGE_GPUS)
    if deploy.behaviour.reserves_for_speculation:
        reserve += BY_SPECULATION.get(options.speculation, FOR_SPECULATION)
    return reserve


def _for_decode_graphs(deploy: SglangDeploy, placement: Placement, steps: Steps) -> float:
    options = deploy.options
    batch = options.graph_batch or (
        steps.graph_batch if placement.split.tensor < 4 else steps.graph_batch_from_four_gpus
    )
    per_replica = PER_LARGE_GRAPH_AND_REPLICA if batch > LARGE_GRAPH_BATCH else PER_GRAPH_AND_REPLICA
    return batch * (PER_GRAPH + (per_replica * options.replicas if options.dp_attention else 0))


def _for_prefill_graphs(deploy: SglangDeploy, tokens: int) -> float:
    if not deploy.behaviour.captures_prefills or deploy.options.eager or deploy.options.eager_prefill:
        return 0
    if deploy.shape and deploy.shape.latent_dim:
        return FOR_LATENT_PREFILL_GRAPHS
    # It captures 38 sizes up to 1,024 tokens, then one for each 256 up to 4,096, then one for each 512.
    sizes = 38 + math.ceil((min(tokens, 4096) - 1024) / 256) + math.ceil(max(tokens - 4096, 0) / 512)
    return PER_PREFILL_GRAPH * sizes
