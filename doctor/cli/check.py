"""llmdoctor check."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from doctor.cli.listings import list_engines, list_gpus
from doctor.cli.options import Json, single, with_options
from doctor.config.settings import DEPLOY_SETTINGS, FILE_SETTINGS, OUTPUT_SETTINGS
from doctor.errors import UsageError


@with_options((*FILE_SETTINGS, *DEPLOY_SETTINGS, *OUTPUT_SETTINGS))
def check(
    context: typer.Context,
    command: Annotated[list[str] | None, typer.Argument(metavar="[-- LAUNCH COMMAND]", hidden=True)] = None,
    json: Json = False,
    replay: Annotated[str | None, typer.Option(metavar="REPORT", help="Judge a JSON report's facts again.")] = None,
    config: Annotated[
        str | None, typer.Option(metavar="FILE", help="By default, llmdoctor.toml or pyproject.toml.")
    ] = None,
    no_config: Annotated[bool, typer.Option("--no-config", help="Read no config file.")] = False,
    **given: Any,
) -> None:
    """Judge a deploy. Without a model, judge the machine and its packages.

    After --, give the command that will start the server, unchanged. For example:

    \b
      llmdoctor check -- vllm serve Qwen/Qwen3-8B                # on this machine
      llmdoctor check --gpu 2xL4 -- vllm serve Qwen/Qwen3-8B     # on GPUs that are not here
      llmdoctor check --file compose.yaml                        # each server in a deploy file
      llmdoctor check --model-id Qwen/Qwen3-8B --quantize nf4    # with transformers

    Exit status: 0 go, 1 no-go, 2 the call is wrong, 3 the question was not answered.
    """
    from doctor.cli.output import Output
    from doctor.cli.progress import progress_on_stderr
    from doctor.config.files import choose_config
    from doctor.config.found import require_outputs_in_checkout
    from doctor.config.values import listed
    from doctor.pipeline import api

    given |= {each.name: single(each, given[each.name]) for each in DEPLOY_SETTINGS if each.once}
    if given["gpu"] == ["list"] or given["engine"] == "list":
        (list_gpus if given["gpu"] == ["list"] else list_engines)()
        return
    chosen = choose_config(config, no_config, context.obj)
    unused = {
        "output": replay is not None,  # someone else's report must not replace this project's own
        "format": json,
    }
    usual = {name: value for name, value in chosen.settings.items() if not unused.get(name)}
    yes = given["yes"]
    shown = {each.name: given.pop(each.name) or usual.get(each.name) for each in OUTPUT_SETTINGS}
    is_configs_output = bool(shown["output"]) and shown["output"] is usual.get("output")
    if is_configs_output:
        require_outputs_in_checkout(chosen)
    inputs = [replay, *listed(given["machine"] or usual.get("machine")), chosen.path, *(given["file"] or ())]
    with _blaming(chosen.path if is_configs_output else None):
        destination = Output.choose(shown["format"], json, shown["output"], bool(shown["verbose"]), inputs)
    with progress_on_stderr() as progress:
        report = api.judge(given | {"yes": yes}, command or (), replay, chosen, progress, context.obj)
    destination.deliver(report)
    sys.exit(report.exit_code)


@contextlib.contextmanager
def _blaming(config: Path | None) -> Iterator[None]:
    """Names the config file in an error about the outputs, if it chose them."""
    try:
        yield
    except UsageError as error:
        if config and str(error).startswith("--output"):
            raise UsageError(f"{config}: {str(error).removeprefix('--')}") from error
        raise
