"""Matrix products, and the extensions for rotary embeddings and norms."""

from __future__ import annotations

from typing import Any

import torch

from kernels_probe.channel import Job
from kernels_probe.kernels.reference import HEADS, ROUNDING, TOKENS, WIDTH, Outcome, kernel, random

EPSILON = 1e-6


def matmul(job: Job) -> Outcome:
    (left, left32), (right, right32) = random(job, TOKENS, WIDTH), random(job, WIDTH, WIDTH)
    # In float64, so that a broken float32 kernel is not compared with itself.
    return left @ right, (left32.double() @ right32.double()).float(), ROUNDING[job["dtype"]]


def rotary(job: Job) -> Outcome:
    half = job["head_dim"] // 2
    (values, values32), (table, table32) = random(job, TOKENS, HEADS, 2 * half), random(job, TOKENS, 1, 2 * half)
    (first, second), (cos, sin) = values32.split(half, -1), table32.split(half, -1)
    if job["module"] == "rotary_emb":
        halves = values.split(half, -1)
        kernel("rotary_emb.apply_rotary")(*halves, *table.split(half, -1), *halves, False)
    else:
        positions, flat = torch.arange(TOKENS, device=job["device"]), values.view(TOKENS, -1)
        kernel(f"{job['module']}.rotary_embedding")(positions, flat, flat.clone(), 2 * half, table[:, 0], True)
    return values, torch.cat([first * cos - second * sin, first * sin + second * cos], -1), ROUNDING[job["dtype"]]


def norm(job: Job) -> Outcome:
    (values, values32), (weight, weight32) = random(job, TOKENS, WIDTH), random(job, WIDTH)
    result: Any = torch.empty_like(values)
    if job["module"] == "dropout_layer_norm":
        unused = [None] * 5  # the bias, and the scales and subsets for training
        fused = kernel("dropout_layer_norm.dropout_add_ln_fwd")
        result = fused(values, None, weight, *unused, 0.0, EPSILON, 1.0, 0, None, False, True)[0]
    elif job["module"] == "sgl_kernel":
        result = kernel("sgl_kernel.rmsnorm")(values, weight, EPSILON)
    else:
        kernel(f"{job['module']}.rms_norm")(result, values, weight, EPSILON)
    scale = (values32.square().mean(-1, keepdim=True) + EPSILON).rsqrt()
    return result, values32 * scale * weight32, ROUNDING[job["dtype"]]
