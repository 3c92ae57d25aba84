"""llmdoctor check."""

import sys
from pathlib import Path
from typing import Any

import click
from click import option

from doctor.cli.options import FILE, report_options


@click.command()
@click.argument("command", nargs=-1, metavar="[-- LAUNCH COMMAND]")
@option("--model-id", "--model", metavar="ID", help="A Hub id, a folder, a GGUF file or repo:Q4_K_M.")
@option("--revision", metavar="REF", help="A branch, tag or commit on the Hub.")
@option("--trust-remote-code/--no-trust-remote-code", default=None, help="Let the model's own code run.")
@option("--engine", metavar="NAME", help="transformers, vllm, tgi, sglang or llama.cpp.")
@option("--engine-version", metavar="VERSION", help="By default, the installed one.")
@option("--quantize", "--quantization", metavar="METHOD", help="nf4, fp4, int8, gptq, awq, fp8, ...")
@option("--double-quant/--no-double-quant", default=None, help="Quantize the 4-bit scales too.")
@option("--dtype", metavar="TYPE", help="auto, float16, bfloat16 or float32.")
@option("--attention", metavar="KERNEL", help="auto, sdpa, eager, flash_attention_2, ...")
@option("--max-total-tokens", "--max-model-len", "--context", metavar="N", help="Tokens in one sequence.")
@option("--max-input-tokens", metavar="N", help="Tokens in one prompt.")
@option("--batch-size", metavar="N", type=int, help="Concurrent sequences.")
@option("--num-shard", "--tensor-parallel-size", "--tp", metavar="N", type=int, help="GPUs to use.")
@option("--kv-cache-dtype", metavar="TYPE", help="auto, fp8, q8_0, ...")
@option("--gpu-memory-utilization", metavar="SHARE", type=float, help="As in the engine.")
@option("--device", metavar="KIND", help="auto, cuda, cpu or mps.")
@option("--python", metavar="PATH", help="The interpreter that will serve.")
@option("--assume-idle/--no-assume-idle", default=None, help="Count memory that other processes hold as free.")
@option("--machine", metavar="FILE", help="Judge for the machine in this snapshot.")
@option("--gpu", metavar="2xA10G", help="Judge for GPUs that are not here. `list` names them.")
@option("--driver", metavar="VERSION", help="The driver that goes with --gpu.")
@option("--replay", metavar="REPORT", type=FILE, help="Judge a JSON report's facts again.")
@option("--url", metavar="URL", help="Send the prompts to a running server.")
@option("--api-key-env", metavar="NAME", help="The variable that holds that server's key.")
@option("--repeat", metavar="N", type=int, help="Rounds of prompts to send to a server.")
@option("--depth", metavar="LEVEL", help="static, probe or warmup (the default).")
@option("--timeout", metavar="SECONDS", type=float, help="The limit for each child process's job.")
@option("--ignore", metavar="ID[:SUBJECT]", multiple=True, help="Show a finding, but let it pass. Repeatable.")
@option("--fail-on", metavar="LEVEL", help="fail or warn: the verdict that exits with 1.")
@report_options
@option("--config", metavar="FILE", type=FILE, help="By default, llmdoctor.toml or pyproject.toml.")
@option("-y", "--yes", is_flag=True, help="Do not ask before a download of over 10 GB.")
@option("-v", "--verbose", is_flag=True, help="Show every finding in full.")
def check(command: tuple[str, ...], config: Path | None, json: bool, **given: Any) -> None:
    """Judge a deploy. Without a model, judge the machine and its packages.

    After --, give the command that will start the server, unchanged.

    Exit status: 0 go, 1 no-go, 2 the call is wrong, 3 the question was not answered.
    """
    from doctor.cli.output import Output
    from doctor.cli.progress import progress_on_stderr
    from doctor.pipeline import api
    from doctor.pipeline.config import OUTPUT_SETTINGS, read_config

    if given["gpu"] == "list":
        _list_gpus()
        return
    defaults = read_config(config)
    if given["replay"]:  # someone else's report must not replace this project's own
        defaults.pop("output", None)
    if json:
        defaults.pop("format", None)
    shown = {name: given.pop(name) or defaults.get(name) for name in OUTPUT_SETTINGS}
    inputs = [given["replay"], given["machine"] or defaults.get("machine"), config]
    destination = Output.choose(shown["format"], json, shown["output"] or (), bool(shown["verbose"]), inputs)
    words = command or (() if given["replay"] or given["url"] else defaults.get("command", ()))
    defaults = {name: value for name, value in defaults.items() if name not in (*OUTPUT_SETTINGS, "command")}
    with progress_on_stderr(ask=not shown["yes"]) as progress:
        report = api.check(command=words, defaults=defaults, progress=progress, **given)
    destination.deliver(report)
    sys.exit(report.exit_code)


def _list_gpus() -> None:
    from doctor.facts import dotted
    from doctor.pipeline.what_if import known_gpus

    for name, card in known_gpus().items():
        print(f"{name:<16} {card.mib / 1024:4.0f} GiB  compute capability {dotted(card.capability):<5} {card.model}")
