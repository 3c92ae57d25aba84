"""Stands in for the parts of SGLang that need a compiler, a real GPU, other ranks or whole files."""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import os
import tempfile
from typing import Any

from kernels_probe.simulation.gpus import MIB, gpus
from kernels_probe.simulation.patching import Name, nothing, operator_stand_ins, returning

from . import names


class SimulatedCommunicator:
    """A communicator that is turned off, so SGLang falls back to torch's collectives."""

    available, disabled = False, True
    __init__ = nothing
    should_custom_ar = returning(False)
    change_state = returning(contextlib.nullcontext())


def patch() -> None:
    from kernels_probe.simulation.compilers import SimulatedKernels  # it imports torch

    names.replace_everywhere(names.COMPILE_KERNEL, returning(SimulatedKernels()))
    names.replace_everywhere(names.ASK_GPU_MEMORY, lambda: gpus.total_bytes // MIB)  # it would run nvidia-smi
    names.replace_everywhere(names.SAME_NODE, lambda group, source_rank=0: [True] * group.size())
    names.replace_everywhere(names.NCCL, SimulatedCommunicator)
    names.CHOOSE_FAST_ALL_REDUCE.replace(returning(SimulatedCommunicator))
    names.NGRAM_CORPUS.replace(nothing)  # its class comes from compiled code
    names.MESSAGE_QUEUE.replace(staticmethod(nothing))
    names.BROADCAST.replace(lambda data, *_, **__: data)
    operator_stand_ins.update(dict.fromkeys(names.SET_UP_DEEP_GEMM, nothing))
    operator_stand_ins[names.COUNT_MULTIPROCESSORS] = lambda: gpus.multiprocessors
    operator_stand_ins[names.PACK_SCALES] = _packed_scales
    _leave_out_warm_ups()
    _read_headers_only()
    _leave_sockets_unconnected()
    _leave_nothing_in_shared_memory()


def _packed_scales(scales: Any, *_: Any) -> Any:
    """Returns DeepGEMM's layout: four scales in each integer, by column, with the rows padded to a multiple of four."""
    *batch, rows, columns = scales.shape
    packed = scales.int().new_empty((*batch, math.ceil(columns / 4), math.ceil(rows / 4) * 4))
    return packed.transpose(-1, -2)[..., :rows, :]


def _leave_out_warm_ups() -> None:
    for warm_up in names.WARM_UPS:
        with contextlib.suppress(Exception):  # SGLang too does without a model whose module fails to import
            warm_up.replace(nothing)


def _read_headers_only() -> None:
    """Drops the options with which the readers would prefetch or copy whole files."""
    read = names.READ_SAFETENSORS.get()

    def read_plainly(files: list[str], *_: Any, **__: Any) -> Any:
        return read(files)

    names.READ_SAFETENSORS.replace(read_plainly)
    names.READ_SAFETENSORS_IN_THREADS.replace(read_plainly)


def _leave_sockets_unconnected() -> None:
    """Stops ZeroMQ from opening sockets in native code, which the dry run forbids."""
    Name("zmq:Socket.bind").replace(nothing)
    Name("zmq:Socket.connect").replace(nothing)
    Name("zmq:Socket.bind_to_random_port").replace(returning(1))


def _leave_nothing_in_shared_memory() -> None:
    """Keeps files out of /dev/shm. A run is killed at its end, so SGLang's own clean-up never comes."""
    shared_path = names.SHARED_FILE.get()

    def scratch_path(name: str) -> str:
        return os.path.join(tempfile.gettempdir(), os.path.basename(shared_path(name)))

    names.replace_everywhere(names.SHARED_FILE, scratch_path)
    multiprocessing.set_start_method("fork", force=True)  # under "spawn", each lock keeps a file
    Name("multiprocessing:set_start_method").replace(nothing)
