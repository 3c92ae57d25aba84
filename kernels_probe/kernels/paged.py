"""A prefill against a paged cache, which is how servers call attention."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from kernels_probe.channel import Job
from kernels_probe.kernels.attention import compare
from kernels_probe.kernels.reference import HEADS, TOKENS, Outcome, call_by_names, kernel

WORKSPACE_BYTES = 128 << 20


class Cache(NamedTuple):
    """One sequence. Keys and values are laid out as pages, tokens, heads, values."""

    keys: Any
    values: Any
    table: Any  # the sequence's pages, in one row


def cache_of(job: Job, key: Any, value: Any) -> Cache:
    pages = math.ceil(TOKENS / job["page"])

    def paged(tensor: Any) -> Any:
        slots = tensor.new_zeros(pages * job["page"], *tensor.shape[1:])
        slots[:TOKENS] = tensor
        return slots.view(pages, job["page"], *tensor.shape[1:])

    return Cache(paged(key), paged(value), integers(job, *range(pages))[None])


def integers(job: Job, *values: int) -> Any:
    return torch.tensor(values, dtype=torch.int32, device=job["device"])


def scale(job: Job) -> float:
    return 1 / math.sqrt(job["head_dim"])


def _workspace(job: Job) -> Any:
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=job["device"])


def _varlen_arguments(job: Job, query: Any, key: Any, value: Any) -> dict[str, Any]:
    cache = cache_of(job, key, value)
    return {
        "q": query,
        "k": cache.keys,
        "v": cache.values,
        "out": torch.empty_like(query),
        "cu_seqlens_q": integers(job, 0, TOKENS),
        "max_seqlen_q": TOKENS,
        "seqused_k": integers(job, TOKENS),
        "max_seqlen_k": TOKENS,
        "softmax_scale": scale(job),
        "causal": True,
        "block_table": cache.table,
    }


def flash_varlen(job: Job) -> Outcome:
    def attend(*inputs: Any) -> Any:
        arguments = _varlen_arguments(job, *inputs)
        kernel(job["function"])(**arguments, fa_version=job["version"])
        return arguments["out"]

    return compare(job, attend)


def triton_unified(job: Job) -> Outcome:
    def attend(*inputs: Any) -> Any:
        arguments = _varlen_arguments(job, *inputs)
        unscaled = dict.fromkeys(("q_descale", "k_descale", "v_descale"))
        kernel(*job["functions"])(**arguments, window_size=(-1, -1), softcap=0, **unscaled)
        return arguments["out"]

    return compare(job, attend)


def flash_with_cache(job: Job) -> Outcome:
    def attend(query: Any, key: Any, value: Any) -> Any:
        cache, bounds = cache_of(job, key, value), integers(job, 0, TOKENS)
        return kernel(*job["functions"])(
            q=query,
            k_cache=cache.keys,
            v_cache=cache.values,
            page_table=cache.table,
            cache_seqlens=integers(job, TOKENS),
            cu_seqlens_q=bounds,
            cu_seqlens_k_new=bounds,
            max_seqlen_q=TOKENS,
            softmax_scale=scale(job),
            causal=True,
        )

    return compare(job, attend)


def triton_extend(job: Job) -> Outcome:
    """Runs Triton's extend kernel twice, the second time with the first half of the sequence in the cache."""

    def extend(start: int, end: int, *inputs: Any) -> Any:
        query, key, value = inputs
        result = torch.empty_like(query[start:end])
        known = {"q_extend": query[start:end], "k_extend": key[start:end], "v_extend": value[start:end]}
        known.update(o_extend=result, k_buffer=key, v_buffer=value, max_len_extend=end - start)
        known.update(qo_indptr=integers(job, 0, end - start), kv_indptr=integers(job, 0, start))
        known.update(kv_indices=torch.arange(TOKENS, device=job["device"]), custom_mask=None, mask_indptr=None)
        known.update(is_causal=True, k_scale=1.0, v_scale=1.0, sm_scale=scale(job))
        call_by_names(kernel(*job["functions"]), known)
        return result

    half = TOKENS // 2
    return compare(job, lambda *inputs: torch.cat([extend(0, half, *inputs), extend(half, TOKENS, *inputs)]))


def flashinfer(job: Job) -> Outcome:
    """Runs FlashInfer's batch wrapper, whose kernels come ready-made. Those for one request are always compiled."""

    def attend(query: Any, key: Any, value: Any) -> Any:
        make = kernel("flashinfer.BatchPrefillWithPagedKVCacheWrapper")
        wrapper, cache = make(_workspace(job), "NHD", **job.get("wrapper", {})), cache_of(job, key, value)
        pages, in_last_page = cache.table[0], integers(job, (TOKENS - 1) % job["page"] + 1)
        layout = (integers(job, 0, TOKENS), integers(job, 0, len(pages)), pages, in_last_page)
        wrapper.plan(*layout, HEADS, HEADS, job["head_dim"], job["page"], causal=True, q_data_type=query.dtype)
        return wrapper.run(query, (cache.keys, cache.values))

    return compare(job, attend)


def tensorrt(job: Job) -> Outcome:
    def attend(query: Any, key: Any, value: Any) -> Any:
        cache, bounds = cache_of(job, key, value), integers(job, 0, TOKENS)
        return kernel("flashinfer.prefill.trtllm_batch_context_with_kv_cache")(
            query=query,
            kv_cache=(cache.keys.transpose(1, 2), cache.values.transpose(1, 2)),
            workspace_buffer=_workspace(job),
            block_tables=cache.table,
            seq_lens=integers(job, TOKENS),
            max_q_len=TOKENS,
            max_kv_len=TOKENS,
            bmm1_scale=scale(job),
            bmm2_scale=1.0,
            batch_size=1,
            cum_seq_lens_q=bounds,
            cum_seq_lens_kv=bounds,
        )

    return compare(job, attend)
