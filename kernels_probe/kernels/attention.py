"""Causal attention at the model's head size."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from kernels_probe.channel import Job
from kernels_probe.kernels.reference import HEADS, ROUNDING, TOKENS, Outcome, Unavailable, kernel, random


def _attend(query: Any, key: Any, value: Any) -> Any:
    query, key, value = (tensor.transpose(0, 1) for tensor in (query, key, value))
    future = torch.ones(TOKENS, TOKENS, dtype=torch.bool, device=query.device).triu(1)
    scores = (query @ key.transpose(-1, -2) / math.sqrt(query.shape[-1])).masked_fill(future, -math.inf)
    return (scores.float().softmax(-1).to(value.dtype) @ value).transpose(0, 1)


def compare(job: Job, attend: Callable[[Any, Any, Any], Any]) -> Outcome:
    """Runs an attention kernel and its reference. Tensors are laid out as tokens, heads, values."""
    pairs = [random(job, TOKENS, HEADS, job["head_dim"]) for _ in range(3)]
    result = attend(*(tensor for tensor, _ in pairs))
    result = result[0] if isinstance(result, tuple) else result
    reference = _attend(*(plain.double() for _, plain in pairs)).float()
    return result.reshape(TOKENS, HEADS, -1), reference, ROUNDING[job["dtype"]]


def eager(job: Job) -> Outcome:
    return compare(job, _attend)


def _sdpa(*inputs: Any) -> Any:
    by_head = [tensor.transpose(0, 1)[None] for tensor in inputs]
    return torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True)[0].transpose(0, 1)


def sdpa(job: Job) -> Outcome:
    """Runs torch's attention, on one back end if the job names it: a mask or a length can steer torch to any."""
    if not job.get("backend"):
        return compare(job, _sdpa)
    choose = kernel("torch.nn.attention.sdpa_kernel")
    backend = getattr(torch.nn.attention.SDPBackend, job["backend"], None)
    if backend is None:
        raise Unavailable("this torch has no such back end")
    # The plain arithmetic always applies, so torch never reaches a back end that it ranks below that.
    with choose([backend, torch.nn.attention.SDPBackend.MATH]):
        query = random(job, 1, HEADS, TOKENS, job["head_dim"])[0]
        if torch._fused_sdp_choice(query, query, query, is_causal=True) != int(backend):
            raise Unavailable("torch will not choose it here")
        return compare(job, _sdpa)


def flash(job: Job) -> Outcome:
    attend = kernel(f"{job['module']}.flash_attn_func")
    return compare(job, lambda *inputs: attend(*(tensor[None] for tensor in inputs), causal=True))


def xformers(job: Job) -> Outcome:
    attend, mask = kernel("xformers.ops.memory_efficient_attention"), kernel("xformers.ops.LowerTriangularMask")()
    return compare(job, lambda *inputs: attend(*(tensor[None] for tensor in inputs), attn_bias=mask))
