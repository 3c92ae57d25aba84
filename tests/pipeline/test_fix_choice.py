"""Other GPUs as a fix, and the order of fixes."""

import pytest

from doctor.facts.machine import Health
from doctor.facts.stack import Stack
from doctor.machines.what_if import what_if_machine
from tests.support import checkpoints
from tests.support.deploys import engine_stack, gpu, judge, machine

LONG_8B = checkpoints.LLAMA_8B | {"context": 131072}
VLLM = "vllm serve {} --dtype bfloat16 --max-model-len 4096"
DOCKER = """docker run --gpus '"device=1,2"' -v {}:/m vllm/vllm-openai /m --dtype bfloat16"""
BROKEN = Health(remap_failed=True)


def result_of(hardware, command, version="0.11.0"):
    software = Stack() if command.startswith("docker") else engine_stack("vllm", version)
    return judge(hardware, None, software, command=command)


def fix_of(result):
    return next(each.fix for each in result.findings if each.blocks and each.id == result.root_cause)


@pytest.mark.parametrize(
    ("cards", "command", "cause", "mask"),
    [
        (["V100", "A100"], VLLM, "dtype.supported", "1"),
        ([gpu("A100", used_mib=70000), "A100"], VLLM, "memory.vram", "1"),
        ([gpu("A100", health=BROKEN), "A100", "A100"], f"{VLLM} -tp 2", "gpu.health", "1,2"),
        (["A100", "V100", "T4", "A100"], f"{VLLM} -tp 2", "dtype.supported", "0,3"),
        (["A100", "V100"], f"CUDA_VISIBLE_DEVICES=1 {VLLM}", "dtype.supported", "0"),
        (["T4", "V100", "A100"], DOCKER, "dtype.supported", "1"),
    ],
)
def test_gpus_that_would_pass_are_named_and_the_command_passes(llama_8b, cards, command, cause, mask):
    hardware = machine(*cards, origin="snapshot")
    result = result_of(hardware, command.format(llama_8b))
    fix = fix_of(result)
    assert result.root_cause == cause
    assert f"CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES={mask}." in fix.text
    assert result_of(hardware, fix.command).root_cause is None


@pytest.mark.parametrize("cards", [["V100", "V100"], ["V100", "T4"], ["V100", gpu("A100", 1, used_mib=70000)]])
def test_gpus_that_would_fail_too_are_not_offered(llama_8b, cards):
    assert "VISIBLE_DEVICES" not in repr(fix_of(result_of(machine(*cards), VLLM.format(llama_8b))))


def test_amds_gpus_are_chosen_by_their_own_variable(llama_8b):
    hardware = what_if_machine("8GB:gfx942,MI300X", None)
    fix = fix_of(judge(hardware, None, Stack(), command=VLLM.format(llama_8b)))
    assert fix.command.startswith("HIP_VISIBLE_DEVICES=1 vllm serve")


def test_the_remedy_that_keeps_most_of_the_context_comes_first(tmp_path):
    model = checkpoints.llama(tmp_path, checkpoints.LLAMA_70B | {"context": 131072})
    fix = fix_of(result_of(what_if_machine("2xH100", None), f"vllm serve {model} -tp 2", "0.28.0"))
    lengths = [int(flags.split()[-1]) for flags in fix.tried if "--max-model-len" in flags]
    assert fix.tried[0].startswith("--gpu-memory-utilization 0.95 --max-model-len")
    assert lengths[0] == max(lengths) > 8192
    assert fix.command.endswith(fix.tried[0])


def test_an_idle_gpu_comes_before_a_shorter_context_and_that_before_narrower_weights(tmp_path):
    command = f"vllm serve {checkpoints.llama(tmp_path, LONG_8B)}"
    assert fix_of(result_of(machine("L4", "L4"), command)).tried[0] == "--tensor-parallel-size 2"
    assert "--quantization" not in fix_of(result_of(machine("L4"), command)).tried[0]
