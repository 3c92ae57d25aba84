"""What vLLM chooses when it is not told: its GPUs, its precision and its lengths."""

import math

from doctor.engines.common import paged
from doctor.engines.common.kernels import SIXTEEN_BITS
from doctor.engines.common.models import lengths_of, overflows_in_float16, scaled_context
from doctor.engines.common.quantization import kernel_name, least_capability, quantization_of
from doctor.engines.parts import Choices, Lengths, Placement, Precision, Split
from doctor.engines.vllm.behaviour import VllmDeploy
from doctor.engines.vllm.environment import within_sentence_limit
from doctor.engines.vllm.kernels import kernels
from doctor.engines.vllm.options import AT_LOAD, UNCOUNTED_AT_LOAD, Options
from doctor.engines.vllm.scheduling import is_pooling
from doctor.engines.vllm.topology import topology
from doctor.facts.architecture import AMPERE, Architecture
from doctor.facts.plan import Limits, Quantization

FALLBACK_CONTEXT = 2048


def with_implied_options(deploy: VllmDeploy) -> VllmDeploy:
    """Sets the options whose meaning depends on the release, unless the command states them outright."""
    behaviour, launch = deploy.behaviour, deploy.request.launch
    implied = dict.fromkeys(deploy.options.false_in_file if behaviour.reads_false_in_file else (), False)
    if behaviour.tower_flag_enables_lora and launch and "--enable-tower-connector-lora" in launch.flags:
        implied.setdefault("lora", True)
    return deploy.with_options(**{name: value for name, value in implied.items() if name not in deploy.request.options})


def choose(deploy: VllmDeploy) -> Choices:
    placement = _placement(deploy)
    precision = Precision(
        dtype=_dtype(deploy, placement.architecture),
        quantization=_quantization(deploy, placement.architecture),
        kv_cache_dtype=paged.cache_dtype(deploy, deploy.behaviour.methods_that_set_cache),
    )
    return Choices(placement, precision, _lengths(deploy), kernels(deploy, placement, precision))


def is_cpu_build(deploy: VllmDeploy) -> bool:
    return "cpu" in deploy.installed.version or (deploy.machine.os == "darwin" and deploy.is_installed)


def _placement(deploy: VllmDeploy) -> Placement:
    options, tensor = deploy.options, deploy.request.num_shard or 1
    device = deploy.device(serves_on_cpu=is_cpu_build(deploy))
    replicas = _replicas_started(options)
    at_hand, needed = len(deploy.gpus(device)), math.ceil(tensor * options.pipeline * replicas / options.nodes)
    uses_cluster = options.asks_for_ray and 0 < at_hand < needed
    split = Split(
        tensor=tensor,
        attention=tensor,
        experts=tensor * options.replicas,  # its replicas share one set of experts
        pipeline=options.pipeline,
        first_rank=options.node_rank * needed,
        spans_machines=options.nodes > 1 or uses_cluster or replicas < options.replicas,
        topology=topology(deploy),
    )
    return deploy.placed("cpu" if device == "mps" else device, at_hand if uses_cluster else needed, split)


def _replicas_started(options: Options) -> int:
    """Counts those on the machines that --nnodes covers. Other commands start the rest."""
    if options.nodes > 1:
        return options.replicas
    if options.replica_rank is not None:
        return 1
    return options.replicas if options.local_replicas is None else min(max(options.local_replicas, 0), options.replicas)


def _dtype(deploy: VllmDeploy, architecture: Architecture) -> str:
    if deploy.request.dtype != "auto":
        return deploy.request.dtype
    stored = deploy.stored_dtype
    usable = _usable_dtypes(deploy, architecture)
    if stored != "float32":
        return stored if stored in usable or not deploy.behaviour.dtype_follows_gpu else usable[0]
    if not deploy.behaviour.float32_follows_gpu:
        return "float16" if "float16" in usable else "bfloat16"
    return "float16" if "float16" in usable and is_pooling(deploy) else usable[0]


def _usable_dtypes(deploy: VllmDeploy, architecture: Architecture) -> list[str]:
    """Lists them in its order of preference."""
    usable = ["bfloat16", "float16", "float32"]
    if architecture.has_bfloat16 is False:
        usable.remove("bfloat16")
    if overflows_in_float16(deploy.shape):
        usable.remove("float16")
    return usable


def _lengths(deploy: VllmDeploy) -> Lengths:
    shape = deploy.shape
    rope, limit = (shape and shape.rope_type) or "", scaled_context(shape)
    if shape and "yarn" in rope and deploy.behaviour.yarn_length_is_scaled:
        limit = shape.context
    if shape and rope == "proportional" and deploy.behaviour.proportional_length_is_scaled:
        limit = shape.context
    usual = shape.rope_original_context if shape and rope in ("longrope", "su") else limit
    lengths = lengths_of(deploy, usual or FALLBACK_CONTEXT, limit, refuses_longer=not deploy.options.allows_longer)
    return within_sentence_limit(deploy, lengths)


def _quantization(deploy: VllmDeploy, architecture: Architecture) -> Quantization | None:
    limits = Limits(
        min_capability=least_capability(deploy, deploy.behaviour.floors),
        dtypes=_kernel_dtypes(deploy, kernel_name(deploy), architecture),
    )
    return quantization_of(deploy, made_at_load(deploy), limits)


def made_at_load(deploy: VllmDeploy) -> tuple[str, ...]:
    return (*AT_LOAD, *UNCOUNTED_AT_LOAD, *(("mxfp4",) if deploy.behaviour.makes_mxfp4 else ()))


def _kernel_dtypes(deploy: VllmDeploy, kernel: str, architecture: Architecture) -> tuple[str, ...]:
    if kernel == "mxfp4":
        return ("bfloat16",)
    if kernel not in ("awq", "gptq"):
        return SIXTEEN_BITS if kernel == "fp8" else ()
    # Naming the method, rather than leaving it to the checkpoint, turns Marlin off.
    without_marlin = deploy.request.quantize == kernel or architecture.is_below(AMPERE)
    if without_marlin and deploy.request.launch and kernel not in deploy.behaviour.packed_kernels_with_bfloat16:
        return ("float16",)
    return SIXTEEN_BITS
