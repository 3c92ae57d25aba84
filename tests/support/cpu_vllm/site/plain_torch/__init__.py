"""A platform for vLLM that needs none of its compiled kernels, so that the wheel built for CUDA serves on a CPU.

Attention and the choice of a greedy token are plain torch, and Triton interprets the model runner's other kernels.
All else is vLLM's own. It leans on private names, so it suits the one release that the tests name.
"""


def register() -> str:
    return "plain_torch.platform.PlainTorchPlatform"
