"""The short cut for several GPUs: only the first rank of each pipeline stage runs, in the first replica."""

from __future__ import annotations

import copy
import functools
import importlib
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from kernels_probe.simulation import journal
from kernels_probe.simulation.gpus import gpus
from kernels_probe.simulation.journal import CannotTell
from kernels_probe.simulation.patching import Name, nothing, returning
from kernels_probe.simulation.processes import Remote

CREATE_CONFIG = Name("vllm.engine.arg_utils:EngineArgs.create_engine_config", optional=True)
CHOOSE_EXECUTOR = Name("vllm.v1.executor.abstract:Executor.get_class", optional=True)
ONE_RANK = Name(
    "vllm.v1.executor.uniproc_executor:UniProcExecutor", "vllm.v1.executor.abstract:UniProcExecutor", optional=True
)
ADDRESS_AND_RANK = "_distributed_args"
TAKES_A_PLAN_FOR_EACH_RANK = "initialize_from_config"
# These would wait for the other ranks.
SAME_NODE = Name("vllm.distributed.parallel_state:in_the_same_node_as", optional=True)
REDUCE_BY_SENDING = Name("vllm.distributed.parallel_state:cpu_all_reduce_", optional=True)
MESSAGE_QUEUE = Name(
    "vllm.distributed.device_communicators.shm_broadcast:MessageQueue.create_from_process_group", optional=True
)


def offer() -> None:
    CREATE_CONFIG.wrap(_create_config)


def _create_config(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    config = real(*args, **kwargs)
    parallel = config.parallel_config
    if parallel.world_size * parallel.data_parallel_size == 1:
        return config
    has_names = CHOOSE_EXECUTOR.get() and MESSAGE_QUEUE.get() and hasattr(ONE_RANK.get(), ADDRESS_AND_RANK)
    if has_names and journal.takes_short_cut("ranks"):
        _take(config)
    elif parallel.world_size * parallel.data_parallel_size > gpus.count or parallel.use_ray:
        raise CannotTell("With a process for each rank, a dry run has neither other machines nor Ray.")
    return config


def _take(config: Any) -> None:
    parallel = config.parallel_config
    if "ray" in (parallel.distributed_executor_backend, parallel.data_parallel_backend):
        importlib.import_module("ray")
        journal.gap("Ray was neither started nor asked to place the ranks.")
    SAME_NODE.replace(lambda group, source_rank=0: [True] * group.size())
    MESSAGE_QUEUE.replace(staticmethod(nothing))
    REDUCE_BY_SENDING.replace(_all_reduce)
    replicas = parallel.data_parallel_size if getattr(config.model_config, "is_moe", True) else 1
    if getattr(parallel, "nnodes", 1) > 1 or parallel.data_parallel_size_local < replicas:
        gpus.show(parallel.world_size * replicas)  # this machine stands in for all
    _be_only_replica(parallel)
    CHOOSE_EXECUTOR.replace(staticmethod(returning(_executor_class(replicas))))


def _be_only_replica(parallel: Any) -> None:
    """Hides the other replicas and nodes from the front end and the scheduler, which would wait for them."""
    parallel.data_parallel_size = parallel.data_parallel_size_local = parallel.nnodes = 1
    parallel.data_parallel_rank = parallel.node_rank = 0
    parallel.data_parallel_external_lb = parallel.data_parallel_hybrid_lb = False
    parallel.data_parallel_backend = "mp"


def _among_replicas(config: Any, replicas: int) -> Any:
    """Gives the workers their replicas back, since those share out the experts."""
    config = copy.copy(config)
    parallel = config.parallel_config = copy.copy(config.parallel_config)
    parallel.data_parallel_size = parallel.data_parallel_size_local = replicas
    return config


def _executor_class(replicas: int) -> type:
    class SimulatedExecutor(ONE_RANK.get()):  # type: ignore[misc]
        """The first stage's executor, whose calls go on to the later stages in their own processes."""

        supports_pp = True

        def __init__(self, config: Any) -> None:
            from kernels_probe.simulation.distributed import world  # it imports torch

            config = _among_replicas(config, replicas) if replicas > 1 else config
            parallel = config.parallel_config
            self._ranks_per_stage = parallel.world_size // parallel.pipeline_parallel_size
            world.running = range(0, parallel.world_size, self._ranks_per_stage)
            later = [Remote(functools.partial(_calls_of_rank, config, rank)) for rank in world.running[1:]]
            self._later: list[Remote] = []  # they make their own calls while they are built
            setattr(self, ADDRESS_AND_RANK, _address_and_rank(0))
            super().__init__(config)
            self._later = later

        def collective_rpc(
            self, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None, **how: Any
        ) -> Any:
            for stage, remote in enumerate(self._later, start=1):
                # Each worker takes itself for the first in a list that has one entry for each rank.
                own = (args[0][stage * self._ranks_per_stage :],) if method == TAKES_A_PLAN_FOR_EACH_RANK else args
                remote.call(method, args=own, kwargs=kwargs)
            first = _finished(super().collective_rpc(method, args=args, kwargs=kwargs)[0])
            results = [first, *(remote.result() for remote in self._later)]
            return _as_asked([result for result in results for _ in range(self._ranks_per_stage)], **how)

        def execute_model(self, scheduler_output: Any, non_block: bool = False) -> Any:
            return self.collective_rpc(
                "execute_model", args=(scheduler_output,), non_block=non_block, single_value=True
            )

    return SimulatedExecutor


def _as_asked(results: list[Any], non_block: bool = False, single_value: bool = False, **_: Any) -> Any:
    result = results[-1] if single_value else results
    if not non_block:
        return result
    future: Future[Any] = Future()
    future.set_result(result)
    return future


def _address_and_rank(rank: int) -> Callable[..., Any]:
    return returning(("tcp://127.0.0.1:1", rank, 0))


def _calls_of_rank(config: Any, rank: int) -> Any:
    stage = type("SimulatedStage", (ONE_RANK.get(),), {ADDRESS_AND_RANK: _address_and_rank(rank)})(config)
    return lambda *args, **kwargs: _finished(stage.collective_rpc(*args, **kwargs)[0])


def _finished(result: Any) -> Any:
    """Waits for an output that is still on its way from the GPU."""
    return result.get_output() if hasattr(result, "get_output") else result


def _all_reduce(tensor: Any, group: Any, *_: Any) -> Any:
    importlib.import_module("torch.distributed").all_reduce(tensor, group=group)
    return tensor
