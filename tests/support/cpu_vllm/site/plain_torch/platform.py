"""Points vLLM at this package's worker and attention."""

from typing import Any

from vllm.platforms.cpu import CpuPlatform

KV_CACHE_BYTES = 1 << 30  # unless a size is given, vLLM takes most of the machine's RAM


class PlainTorchPlatform(CpuPlatform):
    @classmethod
    def get_attn_backend_cls(cls, *_: Any, **__: Any) -> str:
        return "plain_torch.attention.Backend"

    @classmethod
    def import_kernels(cls) -> None:
        """Imports nothing: the wheel's extensions need a GPU's driver."""

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode

        cache, compilation = vllm_config.cache_config, vllm_config.compilation_config
        cache.kv_cache_memory_bytes = cache.kv_cache_memory_bytes or KV_CACHE_BYTES
        compilation.mode, compilation.custom_ops = CompilationMode.NONE, ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        super().check_and_update_config(vllm_config)
        vllm_config.parallel_config.worker_cls = "plain_torch.worker.PlainTorchWorker"
        if vllm_config.parallel_config.world_size == 1:
            vllm_config.parallel_config.distributed_executor_backend = "uni"  # saves importing vLLM once more
