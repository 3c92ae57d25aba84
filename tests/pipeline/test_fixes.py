"""Each suggested fix is applied, and must then pass."""

import shlex

import pytest

from tests.support import checkpoints, ggufs
from tests.support.deploys import cli, cli_report, engine_stack, gpu, judge, machine

LONG_8B = checkpoints.LLAMA_8B | {"context": 131072}
GEMMA = {"model_type": "gemma2", "head_dim": 128}


@pytest.mark.parametrize(
    ("engine", "cards", "figures", "config", "command", "offered"),
    [
        ("vllm 0.11.0", "L4 L4", LONG_8B, {}, "vllm serve {} --port 9", {"--max-model-len", "--tensor-parallel-size"}),
        (
            "vllm 0.11.0",
            "L4",
            LONG_8B,
            {},
            "vllm serve {} --max-model-len 48k",
            {"--max-model-len", "--kv-cache-dtype"},
        ),
        (
            "sglang 0.5.3",
            "H100",
            checkpoints.LLAMA_8B,
            {},
            "python -m sglang.launch_server --model {} --mem-fraction-static 0.15",
            {"--mem-fraction-static"},
        ),
        ("vllm 0.11.0", "H100", checkpoints.LLAMA_70B, {}, "A=1 vllm serve {}", {"--quantization"}),
        ("vllm 0.11.0", "A100 A100 A100", LONG_8B, {}, "vllm serve {} -tp 3", {"--tensor-parallel-size"}),
        (
            "vllm 0.11.0",
            "V100 V100",
            LONG_8B,
            GEMMA,
            "vllm serve {} -tp 2 --dtype bfloat16 --max-model-len 4k",
            {"--dtype"},
        ),
        ("vllm 0.11.0", "A100", checkpoints.LLAMA_8B, {}, "vllm serve {} --max-model-len 9k", {"--max-model-len"}),
        (
            "tgi 3.3.7",
            "L4",
            LONG_8B,
            {},
            "text-generation-launcher --model-id {} --max-total-tokens 99000",
            {"--max-total-tokens"},
        ),
        (
            "sglang 0.5.3",
            "H100 " * 4,
            checkpoints.LLAMA_70B,
            {},
            "python -m sglang.launch_server --model {}",
            {"--tp-size"},
        ),
    ],
)
def test_each_fix_passes_in_the_engines_own_flags(tmp_path, engine, cards, figures, config, command, offered):
    def result(line):
        return judge(machine(*cards.split()), None, engine_stack(*engine.split()), command=line)

    command = command.format(checkpoints.llama(tmp_path, figures, **config))
    fix = next(finding.fix for finding in result(command).findings if finding.blocks)
    assert offered <= {flags.split()[0] for flags in fix.tried}
    assert not config or "--dtype float16" not in repr(fix)
    for line in (fix.command, *(f"{command} {flags}" for flags in fix.tried)):
        fixed = result(line)
        assert (fixed.root_cause, fixed.statuses("memory.vram")) == (None, {"pass"}), line


def test_llama_cpp_is_offered_fewer_layers_and_a_smaller_cache(tmp_path):
    command = f"llama-server -m {ggufs.sparse(tmp_path / 'm.gguf', LONG_8B)} -ngl 99 -c 65536"
    hardware, software = machine("T4"), engine_stack("llama.cpp", "")
    fix = next(each.fix for each in judge(hardware, None, software, command=command).findings if each.blocks)
    assert [flags.split()[0] for flags in fix.tried] == ["--ctx-size", "--cache-type-k", "--n-gpu-layers"]
    for flags in fix.tried:
        assert judge(hardware, None, software, command=f"{command} {flags}").verdict == "pass"


def test_nothing_is_offered_where_nothing_fits(llama_70b):
    result = judge(machine(gpu("T4")), llama_70b)
    assert [(each.fix.tried, each.fix.command) for each in result.findings if each.blocks] == [((), None)]


def test_the_command_for_transformers_runs_as_it_is_printed(llama_8b):
    _, report = cli_report("--model-id", llama_8b, "--gpu", "T4", "--dtype", "float32", "--python", "/usr/bin/python3")
    command = next(each["fix"]["command"] for each in report["findings"] if each["status"] == "fail")
    assert cli(*shlex.split(command)[1:]).returncode == 0
