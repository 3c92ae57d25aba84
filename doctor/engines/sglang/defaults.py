"""What SGLang chooses when it is not told."""

import math

from doctor.engines.common import paged
from doctor.engines.common.models import lengths_of, scaled_context
from doctor.engines.common.quantization import least_capability, quantization_of
from doctor.engines.common.splitting import meeting_address
from doctor.engines.parts import Choices, Placement, Precision, Split
from doctor.engines.sglang.behaviour import SglangDeploy
from doctor.engines.sglang.kernels import kernels
from doctor.engines.sglang.options import AT_LOAD
from doctor.facts import Fix
from doctor.facts.architecture import AMPERE
from doctor.facts.cluster import Topology
from doctor.facts.plan import Limits, Quantization

FALLBACK_CONTEXT = 2048
MEETING_FLAGS = ("--dist-init-addr", "--nccl-init-addr")
ONE_ON_EACH = Fix("Start a command on each machine, with --nnodes, --node-rank and --dist-init-addr.")


def choose(deploy: SglangDeploy) -> Choices:
    placement, limit = _placement(deploy), scaled_context(deploy.shape)
    precision = Precision(
        dtype=_dtype(deploy, placement),
        quantization=_quantization(deploy),
        kv_cache_dtype=paged.cache_dtype(deploy, deploy.behaviour.methods_that_set_cache),
    )
    lengths = lengths_of(deploy, limit or FALLBACK_CONTEXT, limit, refuses_longer=not deploy.options.allows_longer)
    return Choices(placement, precision, lengths, kernels(deploy, placement, precision))


def _placement(deploy: SglangDeploy) -> Placement:
    options, tensor = deploy.options, deploy.request.num_shard or 1
    # With data-parallel attention, the replicas divide the GPUs among them rather than each bringing its own.
    world = tensor * options.pipeline * (1 if options.dp_attention else options.replicas)
    needed = math.ceil(world / options.nodes)
    split = Split(
        tensor=tensor,
        attention=max(tensor // options.replicas, 1) if options.dp_attention else tensor,
        experts=tensor,
        pipeline=options.pipeline,
        first_rank=options.node_rank * needed,
        spans_machines=options.nodes > 1,
        topology=_topology(deploy, world),
    )
    return deploy.placed(deploy.device(serves_on_cpu=False), needed, split)


def _topology(deploy: SglangDeploy, gpus: int) -> Topology:
    nodes, rank = deploy.options.nodes, deploy.options.node_rank
    if nodes > 1:
        address = meeting_address(deploy, *MEETING_FLAGS)
        return Topology(gpus=gpus, nodes=nodes, node_rank=rank, meeting_flag=MEETING_FLAGS[0], meets_at=address)
    return Topology(gpus=gpus, lacks=ONE_ON_EACH if deploy.request.launch else None)


def _dtype(deploy: SglangDeploy, placement: Placement) -> str:
    if placement.architecture.is_below(AMPERE):
        return "float16"  # whatever was asked for
    if deploy.request.dtype != "auto":
        return deploy.request.dtype
    if deploy.stored_dtype != "float32":
        return deploy.stored_dtype
    return "bfloat16" if deploy.shape and deploy.shape.model_type.startswith("gemma") else "float16"


def _quantization(deploy: SglangDeploy) -> Quantization | None:
    limits = Limits(min_capability=least_capability(deploy, deploy.behaviour.floors))
    return quantization_of(deploy, made_at_load(deploy), limits)


def made_at_load(deploy: SglangDeploy) -> tuple[str, ...]:
    return (*AT_LOAD, *deploy.behaviour.also_made_at_load)
