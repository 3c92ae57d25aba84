"""The worker, and what has to be replaced in its process before it loads a model."""

from typing import Any
from unittest.mock import Mock

import torch
from torch import Tensor
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu.sample import gumbel, logprob, sampler


def choose_tokens(logits: Tensor, requests: Tensor, temperatures: Tensor, *rest: Any, **named: Any) -> Tensor:
    """Gives what vLLM's kernel does for a greedy batch, NaN included. Interpreted, that kernel takes far longer."""
    if temperatures[requests].any():
        return gumbel.gumbel_sample(logits, requests, temperatures, *rest, **named)
    return logits.argmax(dim=-1)


def score_tokens(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.float().log_softmax(dim=-1).gather(-1, tokens.long())


class PlainTorchWorker(CPUWorker):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        sampler.gumbel_sample = choose_tokens
        logprob.compute_token_logprobs = score_tokens
        torch.cpu._is_amx_tile_supported = Mock(return_value=False)  # vLLM's use of AMX is compiled
        torch.ops._C.init_cpu_memory_env = Mock()  # it would bind the process to a NUMA node
        # Building any activation looks up these operators too.
        for operator in ("gelu_fast", "gelu_new", "gelu_quick"):
            setattr(torch.ops._C, operator, Mock(side_effect=NotImplementedError(operator)))
        super().__init__(*arguments, **named)
