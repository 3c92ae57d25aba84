"""Products with quantized weights."""

from __future__ import annotations

from typing import Any

import torch

from kernels_probe.channel import Job
from kernels_probe.kernels.reference import TOKENS, WIDTH, Outcome, Unavailable, call_by_names, kernel, random

# What quantizing normally distributed weights costs by itself, with a margin. A broken kernel scores about 1.
QUANTIZATION_NOISE = {"nf4": 0.15, "fp4": 0.2, "int8": 0.04}
# The other formats are compared with their own exact values, so only 16-bit sums stand between the two.
SUMMING_NOISE = 0.03
GROUP = 128
AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


def bitsandbytes(job: Job) -> Outcome:
    import bitsandbytes as bnb

    method, dtype = job["method"], getattr(torch, job["dtype"])
    (inputs, inputs32), (_, weight) = random(job, 1, TOKENS, WIDTH), random(job, WIDTH, WIDTH)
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


def fp8(job: Job) -> Outcome:
    fp8_type = getattr(torch, job.get("fp8_type", "float8_e4m3fn"), None)
    if fp8_type is None:
        raise Unavailable("this torch has no FP8")
    left, right = (torch.randn(rows, WIDTH).to(fp8_type) for rows in (TOKENS, WIDTH))
    one = torch.ones((), device=job["device"])
    options = {"scale_a": one, "scale_b": one, "out_dtype": torch.bfloat16}
    result = kernel("torch._scaled_mm")(left.to(job["device"]), right.to(job["device"]).t(), **options)
    return result[0] if isinstance(result, tuple) else result, left.float() @ right.float().T, SUMMING_NOISE


def packed(values: Any, order: tuple[int, ...] = tuple(range(8))) -> Any:
    """Packs eight 4-bit values into each word, along the last dimension."""
    nibbles = values.reshape(*values.shape[:-1], -1, 8)[..., list(order)]
    return (nibbles << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)


def _grouped(job: Job) -> tuple[Any, Any, Any, Any, Any]:
    """Makes inputs, 4-bit weights by input and output, their zero points and scales, and the exact product."""
    inputs, inputs32 = random({**job, "dtype": "float16"}, TOKENS, WIDTH)
    weights, zeros = torch.randint(16, (WIDTH, WIDTH)), torch.randint(6, 10, (WIDTH // GROUP, WIDTH))
    scales = (torch.rand(WIDTH // GROUP, WIDTH) / 16 + 1 / 16).half()
    exact = (weights - zeros.repeat_interleave(GROUP, 0)) * scales.float().repeat_interleave(GROUP, 0)
    return inputs, weights, zeros, scales.to(job["device"]), inputs32 @ exact


def awq(job: Job) -> Outcome:
    inputs, weights, zeros, scales, reference = _grouped(job)
    weights, zeros = (packed(tensor, AWQ_ORDER).to(job["device"]) for tensor in (weights, zeros))
    return kernel(job["function"])(inputs, weights, scales, zeros, 8), reference, SUMMING_NOISE


def gptq(job: Job) -> Outcome:
    """Runs the port of exllama's GPTQ kernel. The format stores each zero point less one."""
    inputs, weights, zeros, scales, reference = _grouped(job)
    no_order = torch.empty(0, dtype=torch.int32, device=job["device"])
    weights = packed(weights.T).T.contiguous().to(job["device"])
    known = {"a": inputs, "q_weight": weights, "b_q_weight": weights, "b_gptq_scales": scales, "bit": 4}
    known.update(b_gptq_qzeros=packed(zeros - 1).to(job["device"]), use_exllama=True, use_v2_format=False)
    known.update(b_g_idx=no_order, q_perm=no_order)
    call_by_names(kernel(f"{job['module']}.gptq_shuffle"), known)
    return call_by_names(kernel(f"{job['module']}.gptq_gemm"), known), reference, SUMMING_NOISE
