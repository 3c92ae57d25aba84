"""Every private name of SGLang's that the dry run needs, as 1.0.1 spells them."""

from __future__ import annotations

import contextlib
import importlib
import sys
from typing import Any

from kernels_probe.simulation.patching import Name

PACKAGE = "sglang"
_ENGINE = "sglang.srt.entrypoints.engine"
_SCHEDULER = "sglang.srt.managers.scheduler"
_LOADER = "sglang.srt.model_loader.loader"
_RUNNER = "sglang.srt.model_executor.model_runner:ModelRunner"
_COMMUNICATORS = "sglang.srt.distributed.device_communicators"

# The front end.
MAIN = Name("sglang.cli.main:main")
RUN_RECIPE = Name("sglang.cli.serve:run_guide", optional=True)
RUN_DIFFUSION = Name("sglang.cli.serve:_run_diffusion", optional=True)
RESOLVE_ARGUMENTS = Name("sglang.srt.server_args:ServerArgs.resolve_once")
RESOLVED = Name(f"{_ENGINE}:resolving_view")
PARALLEL = Name(f"{_ENGINE}:get_parallel")
RANKS_OF_NODE = Name(f"{_ENGINE}:_calculate_rank_ranges")
LAUNCH_SCHEDULERS = Name(f"{_ENGINE}:Engine._launch_scheduler_processes")
LAUNCH_DETOKENIZERS = Name(f"{_ENGINE}:Engine._launch_detokenizer_subprocesses")
LAUNCH_RESULT = Name(f"{_ENGINE}:SchedulerInitResult")

# The scheduler.
BUILD_SCHEDULER = Name(f"{_SCHEDULER}:Scheduler.__init__")
LOAD_TOKENIZER = Name(f"{_SCHEDULER}:Scheduler.init_tokenizer")
BUILD_ATTENTION = Name(f"{_SCHEDULER}:Scheduler.init_all_attention_backends")
CAPTURE_GRAPHS = Name(f"{_SCHEDULER}:Scheduler.init_all_cuda_graphs")
PLACE_EXPERTS = Name(f"{_RUNNER}.maybe_init_expert_location_metadata")
LOAD_MODEL = Name(f"{_RUNNER}.load_model")
LOAD_WEIGHTS = Name(f"{_LOADER}:DefaultModelLoader.load_weights_only")
ALLOCATE_CACHE = Name(f"{_RUNNER}.alloc_memory_pool")
MEASURE_CACHE = Name("sglang.srt.mem_cache.kv_cache_configurator:KVCacheConfigurator._profile_available_bytes")
PLAN_CACHE = Name("sglang.srt.model_executor.pool_configurator:DefaultPoolConfigurator.calculate_pool_sizes")
BYTES_PER_TOKEN = "_cell_size"
ATTENTION_CHOICES = ("prefill_attention_backend_str", "decode_attention_backend_str")

# What needs a compiler, a real GPU, other ranks or whole files.
COMPILE_KERNEL = Name("sglang.kernels.jit.utils.compile.loader:load_jit")
WARM_UPS = (
    Name(f"{_RUNNER}.maybe_precompile_model_kernels_after_loading", optional=True),
    Name("sglang.srt.models.deepseek_v4:DeepseekV4ForCausalLM._prewarm_mhc_kernels", optional=True),
)
NGRAM_CORPUS = Name("sglang.srt.speculative.cpp_ngram.ngram_corpus:NgramCorpus.__init__", optional=True)
ASK_GPU_MEMORY = Name("sglang.srt.utils.device:get_nvgpu_memory_capacity")
SAME_NODE = Name("sglang.srt.distributed.parallel_state:in_the_same_node_as")
BROADCAST = Name("sglang.srt.managers.tp_worker:broadcast_pyobj")
MESSAGE_QUEUE = Name(f"{_COMMUNICATORS}.shm_broadcast:MessageQueue.create_from_process_group")
NCCL = Name(f"{_COMMUNICATORS}.pynccl:PyNcclCommunicator")
CHOOSE_FAST_ALL_REDUCE = Name(f"{_COMMUNICATORS}.custom_all_reduce:dispatch_custom_allreduce")
READ_SAFETENSORS = Name(f"{_LOADER}:safetensors_weights_iterator")
READ_SAFETENSORS_IN_THREADS = Name(f"{_LOADER}:buffered_multi_thread_safetensors_weights_iterator")

# What would stay in /dev/shm after a run.
SHARED_FILE = Name("sglang.srt.managers.load_snapshot:shm_path_for")

# DeepGEMM's native code asks the GPU for these.
SET_UP_DEEP_GEMM = ("deep_gemm::set_pdl", "deep_gemm::set_num_sms")
PACK_SCALES = "deep_gemm::get_mn_major_tma_aligned_packed_ue8m0_tensor"
COUNT_MULTIPROCESSORS = "deep_gemm::get_num_sms"

# Every start imports these, so runs share the cost.
PRELOADED = ("sglang.srt.entrypoints.http_server", "sglang.srt.managers.tp_worker", "sglang.srt.models.registry")


def preload() -> None:
    for module in PRELOADED:
        with contextlib.suppress(Exception):  # a run that needs it meets the error again
            importlib.import_module(module)


def replace_everywhere(name: Name, stand_in: Any) -> None:
    """Also replaces the copies that SGLang's modules have imported."""
    real = name.get()
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] == PACKAGE:
            vars(module).update({key: stand_in for key, value in vars(module).items() if value is real})
