"""The written rules against real vLLM's dry run, on generated commands. It prints each on which they differ."""

import json
import random
import shlex
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.engines import OFFLINE, VLLM_PYTHON
from doctor.engines.installed import observe_software
from doctor.facts import Request
from doctor.machines.what_if import what_if_machine
from doctor.progress import Progress
from doctor.runners.dry_run.runner import DryRunner
from doctor.target import Target
from tests.support.deploys import facts_of, judge_facts
from tests.support.startable import Shelf

COMMANDS_PER_CARD, SEED = 50, 11
CARDS = ("T4", "A100", "L4", "H100")
MODELS = ("small", "small", "llama", "awq", "fp8", "qwen", "mixtral", "deepseek")
# Prints each switch of the parser, and each flag that has a list of values.
LIST_FLAGS = """
import json, vllm.platforms, vllm.platforms.cpu
vllm.platforms._current_platform = vllm.platforms.cpu.CpuPlatform()
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.config.cache import CacheDType
actions = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())._actions[1:]
flags = {a.option_strings[0]: a.option_strings if a.nargs == 0 else [f"{a.option_strings[0]} {c}" for c in a.choices]
         for a in actions if a.nargs == 0 or a.choices}
named = {"--quantization": QUANTIZATION_METHODS, "--kv-cache-dtype": CacheDType.__args__,
         "--attention-backend": AttentionBackendEnum.__members__}
print(json.dumps(flags | {flag: [f"{flag} {value}" for value in values] for flag, values in named.items()}))
"""
NUMBERS = {
    "--max-model-len": (512, 2048, "8k", 40000, -1),
    "--gpu-memory-utilization": (0.3, 0.6, 0.9, 0.98),
    "--tensor-parallel-size": (2, 3, 4),
    "--pipeline-parallel-size": (2, 4),
    "--max-num-seqs": (1, 64, 1024),
    "--max-num-batched-tokens": (128, 2048, 16384),
    "--block-size": (8, 16, 64),
}
# The rules say most about these, so half of all flags are drawn from them.
JUDGED = (*NUMBERS, "--dtype", "--quantization", "--kv-cache-dtype", "--attention-backend", "--enable-chunked-prefill")


def parser_flags():
    listed = subprocess.run([*OFFLINE, VLLM_PYTHON, "-c", LIST_FLAGS], capture_output=True, text=True, check=True)
    numbers = {flag: [f"{flag} {value}" for value in values] for flag, values in NUMBERS.items()}
    return json.loads(listed.stdout.splitlines()[-1]) | numbers


def generated(draw, flags, shelf):
    chosen = {draw.choice(JUDGED if draw.random() < 0.5 else sorted(flags)) for _ in range(draw.randint(1, 3))}
    words = [draw.choice(flags[flag]) for flag in sorted(chosen)]
    return " ".join(["vllm serve", shlex.quote(str(shelf[draw.choice(MODELS)])), *words])


def main():
    draw, flags, counts = random.Random(SEED), parser_flags(), Counter()
    software = observe_software(Request(engine="vllm", python=VLLM_PYTHON), Target.here())
    with tempfile.TemporaryDirectory() as folder:
        shelf = Shelf(Path(folder))
        for card in CARDS:
            with DryRunner(Target.here(), Progress()) as runner:
                for _ in range(COMMANDS_PER_CARD):
                    command = generated(draw, flags, shelf)
                    facts = facts_of(what_if_machine(f"4x{card}", None), None, software, command, assume_idle=True)
                    counts[_compared(facts, runner, f"{card} {command.replace(folder + '/', '')}")] += 1
    for (rules, engine), count in sorted(counts.items()):
        print(f"rules {rules}, engine {engine}: {count}")


def _compared(facts, runner, label):
    failures = [finding for finding in judge_facts(facts).findings if finding.blocks]
    run, rules = runner.ask(facts), "fail" if failures else "pass"
    if (rules, run.outcome) not in (("pass", "starts"), ("fail", "refused")):
        said = run.failure and f"{run.failure.cause}: {' '.join(run.failure.evidence)}"
        print(f"rules {rules}, engine {run.outcome}: {label}", flush=True)
        for line in filter(
            None, [*(f"{each.id} ({each.rule}): {each.summary}" for each in failures), said, run.reason]
        ):
            print(f"    {line[:400]}", flush=True)
    return rules, run.outcome
