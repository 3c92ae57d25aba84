"""What the made-up engine can do as it starts, each in the way that a real engine does it."""

import argparse
import ctypes
import os
import signal
import socket
import time
from pathlib import Path

import pynvml
import torch
from safetensors.torch import load_file

from kernels_probe.simulation import blame, journal, processes, storage

skip_profile = False


def serve(checkpoint, rows="64"):
    journal.enter("model")
    with torch.device("cuda"):
        model = torch.nn.ParameterDict({name: torch.empty(int(rows), 1024) for name in ("up_weight", "down_weight")})
    journal.enter("weights")
    tensors = load_file(checkpoint) if checkpoint.endswith(".safetensors") else torch.load(checkpoint)
    for name, tensor in tensors.items():
        dict(model.named_parameters())[name].data.copy_(tensor)
    weights = torch.cuda.memory_allocated()
    journal.note(unloaded_weights=storage.never_filled(model), dtype=str(model["up_weight"].device))
    journal.enter("profile")
    for _ in range(3):
        torch.zeros(256, 1024, device="cuda") @ model["up_weight"].T
    journal.note_rank(0, weights_bytes=weights, activation_bytes=torch.cuda.max_memory_allocated() - weights)


def describe_gpus():
    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByIndex(pynvml.nvmlDeviceGetCount() - 1)
    by_nvml = (pynvml.nvmlDeviceGetCount(), pynvml.nvmlDeviceGetName(handle))
    by_torch = (torch.cuda.device_count(), torch.cuda.get_device_capability())
    journal.gap(f"{by_nvml} {by_torch} {hasattr(ctypes.CDLL('libcuda.so.1'), 'cuInit')}")


def parse(*arguments):
    argparse.ArgumentParser().parse_args(arguments)


def object_to_setting():
    journal.enter("model")
    raise ValueError("block size 7 is not supported")


def divide(heads):
    journal.enter("model")
    return 8 // int(heads)


def check_scale(checkpoint):
    journal.enter("model")
    scale = torch.empty(1, device="cuda").copy_(load_file(checkpoint)["scale"]) * 2
    if scale.item() != 0.5:
        raise ValueError("the scale is wrong")


def use_missing_stream_method():
    journal.enter("devices")
    torch.cuda.current_stream().is_new_in_this_release()


def download():
    journal.enter("tokenizer")
    try:
        socket.create_connection(("127.0.0.1", 9))
    except OSError:
        raise ValueError("no vocabulary") from None


def need_extra():
    journal.enter("configuration")
    import an_absent_extra  # noqa: F401


def run_model_code(folder):
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    journal.enter("configuration")
    get_class_from_dynamic_module("modeling.Model", folder)


def listen(port, path):
    for family, address in ((socket.AF_INET, ("127.0.0.1", int(port))), (socket.AF_UNIX, path)):
        with socket.socket(family) as server:
            server.bind(address)
            server.listen()


def write_cache():
    (Path.home() / "statistics").write_text("")
    journal.gap(str(Path.home()))


def crash(stage):
    journal.enter(stage)
    if not skip_profile:
        os.kill(os.getpid(), signal.SIGSEGV)


def hang():
    journal.enter("model")
    time.sleep(60)


def fail_in_profile_pass():
    with blame.skippable("The profile pass"):
        raise RuntimeError("no kernel")


def two_stages(fault=None):
    def second_stage():
        journal.note_rank(1, weights_bytes=2)
        return object_to_setting if fault else os.getpid

    journal.note_rank(0, weights_bytes=1)
    assert processes.Remote(second_stage, __name__)() != os.getpid()
