"""llmdoctor check."""

from pathlib import Path
from typing import Annotated

import typer

from doctor.cli.options import Format, Json, Outputs, Text, option


def check(
    context: typer.Context,
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- LAUNCH COMMAND]", help="The command that will start the server.")
    ] = None,
    model_id: Annotated[
        Text, option("--model-id", "--model", metavar="ID", help="A Hub id, a folder, a GGUF file or repo:Q4_K_M.")
    ] = None,
    revision: Annotated[Text, option(metavar="REF", help="A branch, tag or commit on the Hub.")] = None,
    trust_remote_code: Annotated[
        bool | None, option("--trust-remote-code", help="Let the model's own code run.")
    ] = None,
    engine: Annotated[Text, option(metavar="NAME", help="transformers, vllm, tgi, sglang or llama.cpp.")] = None,
    engine_version: Annotated[Text, option(metavar="VERSION", help="[default: the installed one]")] = None,
    quantize: Annotated[
        Text,
        option(
            "--quantize",
            "--quantization",
            metavar="METHOD",
            help="nf4, fp4, int8, gptq, awq, fp8, ... [default: the checkpoint's]",
        ),
    ] = None,
    double_quant: Annotated[
        bool | None, option("--double-quant/--no-double-quant", help="Quantize the 4-bit scales too.")
    ] = None,
    dtype: Annotated[Text, option(metavar="TYPE", help="auto, float16, bfloat16 or float32.")] = None,
    attention: Annotated[Text, option(metavar="KERNEL", help="auto, sdpa, eager, flash_attention_2, ...")] = None,
    max_total_tokens: Annotated[
        Text, option("--max-total-tokens", "--max-model-len", "--context", metavar="N", help="Tokens in one sequence.")
    ] = None,
    max_input_tokens: Annotated[Text, option(metavar="N", help="Tokens in one prompt.")] = None,
    batch_size: Annotated[int | None, option(metavar="N", help="Concurrent sequences.")] = None,
    num_shard: Annotated[
        int | None, option("--num-shard", "--tensor-parallel-size", "--tp", metavar="N", help="GPUs to use.")
    ] = None,
    kv_cache_dtype: Annotated[Text, option(metavar="TYPE", help="auto, fp8, q8_0, ...")] = None,
    gpu_memory_utilization: Annotated[float | None, option(metavar="SHARE", help="As in the engine.")] = None,
    device: Annotated[Text, option(metavar="KIND", help="auto, cuda, cpu or mps.")] = None,
    python: Annotated[Text, option(metavar="PATH", help="The interpreter that will serve.")] = None,
    assume_idle: Annotated[
        bool | None, option("--assume-idle", help="Count memory that other processes hold as free.")
    ] = None,
    machine: Annotated[Text, option(metavar="FILE", help="Judge for the machine in this snapshot.")] = None,
    gpu: Annotated[Text, option(metavar="2xA10G", help="Judge for GPUs that are not here. `list` names them.")] = None,
    driver: Annotated[Text, option(metavar="VERSION", help="The driver that goes with --gpu.")] = None,
    replay: Annotated[Path | None, option(metavar="REPORT", help="Judge a JSON report's facts again.")] = None,
    url: Annotated[Text, option("--url", metavar="URL", help="Send the prompts to a running server.")] = None,
    api_key_env: Annotated[Text, option(metavar="NAME", help="The variable that holds that server's key.")] = None,
    repeat: Annotated[int | None, option(metavar="N", help="Rounds of prompts to send to a server.")] = None,
    depth: Annotated[Text, option(metavar="LEVEL", help="static, probe or warmup. [default: warmup]")] = None,
    timeout: Annotated[float | None, option(metavar="SECONDS", help="The limit for each child process's job.")] = None,
    ignore: Annotated[list[str] | None, option(metavar="ID[:SUBJECT]", help="Show a finding, but let it pass.")] = None,
    fail_on: Annotated[Text, option(metavar="LEVEL", help="fail or warn: the verdict that exits with 1.")] = None,
    format: Format = None,
    json: Json = False,
    output: Outputs = None,
    config: Annotated[Path | None, option(metavar="FILE", help="[default: llmdoctor.toml or pyproject.toml]")] = None,
    yes: Annotated[bool, option("--yes", "-y", help="Do not ask before a download of over 10 GB.")] = False,
    verbose: Annotated[bool, option("--verbose", "-v", help="Show every finding in full.")] = False,
) -> None:
    """Judge a deploy. Without a model, judge the machine and its packages.

    Exit status: 0 go, 1 no-go, 2 the call is wrong, 3 the question was not answered.
    """
    from doctor.cli.output import Output
    from doctor.cli.progress import progress_on_stderr
    from doctor.pipeline import api
    from doctor.pipeline.config import OUTPUT_SETTINGS, read_config

    if gpu == "list":
        _list_gpus()
    defaults = read_config(config)
    shown = {name: defaults.pop(name) for name in OUTPUT_SETTINGS if name in defaults}
    format = format or (None if json else shown.get("format"))
    destination = Output.choose(format, json, output or shown.get("output", []), verbose or shown.get("verbose", False))
    configured = defaults.pop("command", ())
    settings = {
        name: value
        for name, value in context.params.items()
        if name not in (*OUTPUT_SETTINGS, "json", "config", "command") and value not in (None, ())
    }
    words = command or (() if replay or url else configured)
    with progress_on_stderr(ask=not (yes or shown.get("yes"))) as progress:
        report = api.check(command=words, defaults=defaults, progress=progress, **settings)
    destination.deliver(report)
    raise typer.Exit(report.exit_code)


def _list_gpus() -> None:
    from doctor.facts import dotted
    from doctor.pipeline.elsewhere import known_gpus

    for name, card in known_gpus().items():
        print(f"{name:<16} {card.mib / 1024:4.0f} GiB  compute capability {dotted(card.capability):<5} {card.model}")
    raise typer.Exit
