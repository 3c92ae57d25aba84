"""Every private name of vLLM's that the dry run needs, as 0.11 to 0.36 spell them."""

from __future__ import annotations

import contextlib
import importlib

from kernels_probe.simulation.patching import Name

PACKAGE = "vllm"
_SERVE = "vllm.entrypoints.cli.serve"
_LOADERS = "vllm.model_executor.model_loader"
_COMMUNICATORS = "vllm.distributed.device_communicators"
_WORKER = "vllm.v1.worker.gpu_worker:Worker"

# The front end.
MAIN = Name("vllm.entrypoints.cli.main:main")
RUN_SERVER = Name(f"{_SERVE}:run_server")
RUN_MANY_SERVERS = (Name(f"{_SERVE}:run_multi_api_server"), Name(f"{_SERVE}:run_dp_supervisor", optional=True))
HEADLESS_ENGINES = (Name(f"{_SERVE}:CoreEngineProcManager"), Name(f"{_SERVE}:MultiprocExecutor", optional=True))
CREATE_CONFIG = Name("vllm.engine.arg_utils:EngineArgs.create_engine_config")
INSPECT_IN_SUBPROCESS = Name("vllm.model_executor.models.registry:_run_in_subprocess")
MAKE_CLIENT = Name("vllm.v1.engine.core_client:EngineCoreClient.make_async_mp_client")
IS_HUB_BLOB = Name("vllm.transformers_utils.config:_is_hub_cache_blob", optional=True)
HUB_CACHE = "huggingface_hub.constants:HF_HUB_CACHE"

# The engine.
ENGINE_CORE = Name("vllm.v1.engine.core:EngineCore")
PLAN_CACHE = Name("vllm.v1.engine.core:plan_kv_cache", "vllm.v1.engine.core:get_kv_cache_configs")
EXECUTOR = Name("vllm.v1.executor.uniproc_executor:UniProcExecutor", "vllm.v1.executor.abstract:UniProcExecutor")
EXECUTOR_RANKS = "_distributed_args"
INITIALIZE_CACHE = "initialize_from_config"
# Calls to a worker that need real kernels or the driver's virtual memory. The extensible cache stays on, as it would
# with a real driver: turning it off changes the memory budget.
SKIPPED_CALLS = ("compile_or_warm_up_model", "extend_kv_cache", "extensible_kv_cache_unsupported_reason")
CALL_WITHOUT_RESULTS = "compile_or_warm_up_model"

# The worker.
LOAD_MODEL = Name(f"{_WORKER}.load_model")
MEASURE_MEMORY = Name(f"{_WORKER}.determine_available_memory")
ALLOCATE_CACHE = Name(f"{_WORKER}.{INITIALIZE_CACHE}")
LOAD_WEIGHTS = Name(f"{_LOADERS}.default_loader:DefaultModelLoader.load_weights")
PROFILE_PASS, PROFILE_GRAPHS = "profile_run", "profile_cudagraph_memory"
SKIP_COMPILING = "do_not_compile"
DRAFT_HOLDERS = ("drafter", "speculator")
EXTENSIBLE_CACHE = "enable_extensible_kv_cache"
# Attributes that lead from a layer's quantization method to the kernel that it chose.
KERNEL_HOLDERS = ("scheme", "kernel", "fp8_linear", "w8a8_block_fp8_linear", "experts_cls")

# What needs other ranks or the network.
SAME_NODE = Name("vllm.distributed.parallel_state:in_the_same_node_as")
REDUCE_BY_SENDING = Name("vllm.distributed.parallel_state:cpu_all_reduce_", optional=True)
MESSAGE_QUEUE = Name(f"{_COMMUNICATORS}.shm_broadcast:MessageQueue.create_from_process_group")
NCCL = Name(f"{_COMMUNICATORS}.pynccl:PyNcclCommunicator")
FAST_ALL_REDUCES = (
    Name(f"{_COMMUNICATORS}.custom_all_reduce:CustomAllreduce"),
    Name(f"{_COMMUNICATORS}.symm_mem:SymmMemCommunicator", optional=True),
    Name(f"{_COMMUNICATORS}.flashinfer_all_reduce:FlashInferAllReduce", optional=True),
)
KERNEL_SERVER_REACHABLE = Name("vllm.utils.flashinfer:has_nvidia_artifactory", optional=True)

# Compiled operators that register no shapes, with the number of results that are shaped like the first argument.
LIKE_FIRST_ARGUMENT = {"_vllm_fa2_C::varlen_fwd": 2, "_vllm_fa3_C::fwd": 4}
ARRANGE_SCALES = (
    Name("vllm.utils.deep_gemm:transform_sf_into_required_layout", optional=True),
    Name("vllm.model_executor.layers.quantization.utils.fp8_utils:transform_sf_into_required_layout", optional=True),
)
VIEW_OF_HOST_MEMORY = "_C::get_cuda_view_from_cpu_tensor"

# Every start imports these, so runs share the cost.
PRELOADED = (
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.cli.run_batch",
    "vllm.entrypoints.cli.openai",
    "vllm.v1.engine.async_llm",
    "vllm.v1.worker.gpu_model_runner",
    "vllm.v1.worker.gpu.model_runner",
)


def preload() -> None:
    for module in PRELOADED:
        with contextlib.suppress(Exception):  # a run that needs it meets the error again
            importlib.import_module(module)
