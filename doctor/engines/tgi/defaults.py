"""What TGI chooses when it is not told: its GPUs and its precision."""

from doctor.engines.common import paged
from doctor.engines.common.kernels import GPUS
from doctor.engines.common.quantization import quantization_of
from doctor.engines.parts import Choices, Placement, Precision, Split
from doctor.engines.tgi.behaviour import TgiDeploy
from doctor.engines.tgi.families import LLAMA_4, model_type
from doctor.engines.tgi.kernels import kernels
from doctor.engines.tgi.lengths import lengths
from doctor.engines.tgi.options import AT_LOAD, PACKED
from doctor.engines.tgi.quantization import ignores_method
from doctor.facts.architecture import AMPERE
from doctor.facts.plan import Device, Limits

NEED_AMPERE = ("marlin", "exl2", "fp8", "fbgemm_fp8")


def choose(deploy: TgiDeploy) -> Choices:
    method = deploy.stored_method or deploy.request.quantize
    placement = _placement(deploy, method)
    limits = Limits(devices=GPUS, min_capability=AMPERE if method in NEED_AMPERE else None)
    precision = Precision(
        dtype=_dtype(deploy, placement, method),
        quantization=None if ignores_method(deploy, placement) else quantization_of(deploy, AT_LOAD, limits),
        kv_cache_dtype=paged.cache_dtype(deploy),
    )
    return Choices(placement, precision, lengths(deploy), kernels(deploy, placement, precision))


def _placement(deploy: TgiDeploy, method: str | None) -> Placement:
    device = deploy.device(serves_on_cpu=method is None and (deploy.request.num_shard or 1) == 1)
    device = "cpu" if device == "mps" else device
    shards = deploy.request.num_shard or _usual_shards(deploy, device)
    return deploy.placed(device, shards, Split(tensor=shards, attention=shards, experts=shards))


def _usual_shards(deploy: TgiDeploy, device: Device) -> int:
    if deploy.options.sharded is False:
        return 1
    return max(len(deploy.gpus(device)), 1) if deploy.options.sharded or counts_gpus(deploy) else 1


def counts_gpus(deploy: TgiDeploy) -> bool:
    """Tells whether there is a mask, all of whose GPUs the launcher then uses. A container has one."""
    is_masked = deploy.machine.masks.keys() & {"CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"}
    return bool(is_masked or deploy.request.container) or deploy.machine.origin == "what-if"


def _dtype(deploy: TgiDeploy, placement: Placement, method: str | None) -> str:
    """Gives the dtype, which is float16 for most families, whatever the checkpoint says."""
    if model_type(deploy) == LLAMA_4:
        return "bfloat16"
    if deploy.request.dtype != "auto":
        return deploy.request.dtype
    if placement.device == "cpu":
        return "float32"
    takes_bfloat16 = method not in PACKED and model_type(deploy) in deploy.behaviour.bfloat16_types
    return "bfloat16" if takes_bfloat16 else "float16"
