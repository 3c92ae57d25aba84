"""Single kernels, each compared with float32 arithmetic on the CPU over the very same inputs."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from kernels_probe.channel import Job, emit

# Several times the rounding of one value, since sums of rounded products drift. TF32 may stand in for float32.
ROUNDING = {"float32": 2e-3, "float16": 5e-3, "bfloat16": 3e-2}
# What quantizing normally distributed weights costs by itself, with a margin. A broken kernel scores about 1.
QUANTIZATION_NOISE = {"nf4": 0.15, "fp4": 0.2, "int8": 0.04}
WIDTH, TOKENS, HEADS = 256, 48, 4

Outcome = tuple[Any, Any, float]  # the result, the reference and the tolerance


def run(job: Job) -> None:
    torch.manual_seed(0)
    with torch.no_grad():
        result, reference, tolerance = PROBES[job["kind"]](job)
        error = float((result.float().cpu() - reference).norm() / reference.norm())
    emit("kernel", error=error if math.isfinite(error) else None, tolerance=tolerance)


def _random(job: Job, *shape: int) -> tuple[Any, Any]:
    """A tensor for the kernel, and the same rounded values in float32."""
    values = torch.randn(*shape).to(getattr(torch, job["dtype"]))
    return values.to(job["device"]), values.float()


def _matmul(job: Job) -> Outcome:
    (left, left32), (right, right32) = _random(job, TOKENS, WIDTH), _random(job, WIDTH, WIDTH)
    # In float64, so that a broken float32 kernel is not compared with itself.
    return left @ right, (left32.double() @ right32.double()).float(), ROUNDING[job["dtype"]]


def _attention_inputs(job: Job) -> tuple[list[Any], Any]:
    pairs = [_random(job, 1, HEADS, TOKENS, job["head_dim"]) for _ in range(3)]
    query, key, value = (plain for _, plain in pairs)
    future = torch.ones(TOKENS, TOKENS, dtype=torch.bool).triu(1)
    scores = (query @ key.transpose(-1, -2) / math.sqrt(job["head_dim"])).masked_fill(future, -math.inf)
    return [tensor for tensor, _ in pairs], scores.softmax(-1) @ value


def _sdpa(job: Job) -> Outcome:
    inputs, reference = _attention_inputs(job)
    return torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True), reference, ROUNDING[job["dtype"]]


def _bitsandbytes(job: Job) -> Outcome:
    import bitsandbytes as bnb

    method, dtype = job["method"], getattr(torch, job["dtype"])
    (inputs, inputs32), (_, weight) = _random(job, 1, TOKENS, WIDTH), _random(job, WIDTH, WIDTH)
    if method == "int8":
        layer = bnb.nn.Linear8bitLt(WIDTH, WIDTH, bias=False, has_fp16_weights=False, threshold=6.0)
    else:
        options = {"compute_dtype": dtype, "compress_statistics": job["double_quant"], "quant_type": method}
        layer = bnb.nn.Linear4bit(WIDTH, WIDTH, bias=False, **options)
    layer.weight.data = weight.to(dtype)
    layer = layer.to(job["device"]).eval()  # this is what quantizes it
    # A prefill and a decode take different kernels.
    result = torch.cat([layer(inputs), *(layer(inputs[:, n : n + 1]) for n in range(TOKENS))], dim=1)
    return result, (inputs32 @ weight.T).repeat(1, 2, 1), QUANTIZATION_NOISE[method]


PROBES: dict[str, Callable[[Job], Outcome]] = {"matmul": _matmul, "sdpa": _sdpa, "bitsandbytes": _bitsandbytes}
