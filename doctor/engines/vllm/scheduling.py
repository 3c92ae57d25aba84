"""Which of vLLM's two engines runs, and how much it takes in one step."""

from typing import NamedTuple

from doctor.engines.parts import Choices, Placement, Precision
from doctor.engines.vllm.behaviour import VllmDeploy
from doctor.facts import GIB
from doctor.facts.architecture import AMPERE
from doctor.facts.machine import Gpu

LARGE_GPU_BYTES, LARGEST_GPU_BYTES = 70 * GIB, 160 * GIB
LONG_CONTEXT = 32768
SMALL_STEP, LARGE_STEP = 2048, 8192


class Step(NamedTuple):
    tokens: int
    sequences: int
    is_chunked: bool  # a long prompt is cut into several steps


def is_pooling(deploy: VllmDeploy) -> bool:
    return deploy.shape is not None and deploy.shape.task == "encoder"


def is_v1(deploy: VllmDeploy, placement: Placement, precision: Precision) -> bool:
    if deploy.behaviour.has_only_v1:
        return True
    if deploy.options.use_v1 is not None:
        return deploy.options.use_v1
    suits = (
        not placement.architecture.is_below(AMPERE) and precision.dtype != "float32" and not precision.kv_cache_dtype
    )
    return deploy.behaviour.prefers_v1 and suits


def step_of(deploy: VllmDeploy, choices: Choices) -> Step:
    v1, length = is_v1(deploy, choices.placement, choices.precision), choices.lengths.total
    gpu = next(iter(choices.placement.gpus), None)
    is_large = v1 and gpu is not None and _takes_large_steps(deploy, gpu)
    is_chunked = _is_chunked(deploy, v1, length)
    chunk = LARGE_STEP if is_large else SMALL_STEP
    tokens = chunk if is_chunked else max(length, SMALL_STEP)
    if is_large and gpu and gpu.total_bytes >= LARGEST_GPU_BYTES:
        tokens = max(tokens, deploy.behaviour.step_tokens_on_largest_gpus)
    stated = deploy.options.batched_tokens
    sequences = deploy.request.batch_size or (1024 if is_large else 256)
    return Step(tokens if stated is None else stated, sequences, is_chunked)


def _takes_large_steps(deploy: VllmDeploy, gpu: Gpu) -> bool:
    is_excepted = deploy.behaviour.a100_takes_small_steps and ("A100" in gpu.name or gpu.unified)
    return gpu.total_bytes >= LARGE_GPU_BYTES and not is_excepted


def _is_chunked(deploy: VllmDeploy, v1: bool, length: int) -> bool:
    if is_pooling(deploy):
        return False
    if v1 and deploy.behaviour.v1_always_chunks:
        return True
    if deploy.options.chunked_prefill is not None:
        return deploy.options.chunked_prefill
    is_plain_text = deploy.shape is not None and deploy.shape.task == "causal" and not deploy.options.lora
    return v1 or (deploy.behaviour.chunks_long_prompts and length > LONG_CONTEXT and is_plain_text)
