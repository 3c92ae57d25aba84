"""FlashAttention's compiled modules, for an image that has them without the Python package that goes with them."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from kernels_probe.channel import Job
from kernels_probe.kernels.attention import compare
from kernels_probe.kernels.paged import cache_of, integers, scale
from kernels_probe.kernels.reference import TOKENS, Outcome, Unavailable, kernel

NO_DROPOUT = NO_SOFTCAP = 0.0
CAUSAL_WINDOW = (-1, 0)


def first(job: Job) -> Outcome:
    def attend(query: Any, key: Any, value: Any) -> Any:
        result, bounds = torch.empty_like(query), integers(job, 0, TOKENS)
        settings = (NO_DROPOUT, scale(job), False, True, False, 0, None)
        kernel("flash_attn_cuda.fwd")(query, key, value, result, bounds, bounds, TOKENS, TOKENS, *settings)
        return result

    return compare(job, attend)


def second(job: Job) -> Outcome:
    """Runs FlashAttention 2 with each release's list of arguments, until the module accepts one."""
    forward = kernel("flash_attn_2_cuda.varlen_fwd")

    def attend(query: Any, key: Any, value: Any) -> Any:
        key, value, table = cache_of(job, key, value) if job.get("page") else (key, value, None)
        bounds = integers(job, 0, TOKENS)
        tensors = (query, key, value, torch.empty_like(query), bounds, bounds)
        settings = (TOKENS, TOKENS, NO_DROPOUT, scale(job), False, True)
        for arguments in (
            (None, None, table, None, *settings, *CAUSAL_WINDOW, NO_SOFTCAP),
            (None, table, None, *settings, *CAUSAL_WINDOW),
            (*settings, *CAUSAL_WINDOW),
            settings,
        ):
            with contextlib.suppress(TypeError):
                return forward(*tensors, *arguments, False, None)[0]
        raise Unavailable("this release of flash_attn_2_cuda takes other arguments")

    return compare(job, attend)
