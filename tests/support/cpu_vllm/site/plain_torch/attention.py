"""Paged attention in plain torch. A cache is [block, head, position, key then value]."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backend import AttentionType, CommonAttentionMetadata
from vllm.v1.attention.backends.cpu_attn import (
    CPUAttentionBackend,
    CPUAttentionBackendImpl,
    CPUAttentionMetadataBuilder,
)


class Builder(CPUAttentionMetadataBuilder):
    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> CommonAttentionMetadata:
        return common_attn_metadata


class Attention(CPUAttentionBackendImpl):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        if self.sliding_window != -1 or self.logits_soft_cap or self.alibi_slopes is not None or self.sinks is not None:
            raise NotImplementedError("The tests' attention is full attention only")

    def do_kv_cache_update(self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
        if self.attn_type == AttentionType.DECODER:
            block_size, slots = kv_cache.shape[2], slots[: len(key)]
            is_real = slots >= 0  # padding has no slot
            pairs = torch.cat((key, value), dim=-1)
            kv_cache[slots[is_real] // block_size, :, slots[is_real] % block_size] = pairs[is_real]

    def forward(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, cache: Tensor, batch: Any, output: Tensor, **_: Any
    ) -> Tensor:
        if batch is None:  # a run that only measures memory
            return output
        for request, (first, end) in enumerate(pairwise(batch.query_start_loc.tolist())):
            if self.attn_type == AttentionType.DECODER:
                length = int(batch.seq_lens[request])
                keys, values = _history(cache, batch.block_table_tensor[request], length)
                mask = causal_lower_right(end - first, length)
            else:
                keys, values, mask = key[first:end], value[first:end], None
            by_head = (each.transpose(0, 1).unsqueeze(0) for each in (query[first:end], keys, values))
            mixed = scaled_dot_product_attention(*by_head, attn_mask=mask, scale=self.scale, enable_gqa=True)
            output[first:end] = mixed.squeeze(0).transpose(0, 1)
        return output


def _history(cache: Tensor, blocks: Tensor, length: int) -> tuple[Tensor, ...]:
    """Gives one sequence's keys and values, each as [position, head, width]."""
    positions, block_size = torch.arange(length), cache.shape[2]
    return cache[blocks[positions // block_size], :, positions % block_size].chunk(2, dim=-1)


class Backend(CPUAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[Attention]:
        return Attention

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder
