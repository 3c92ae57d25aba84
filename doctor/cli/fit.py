"""llmdoctor fit."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from doctor.cli.listings import list_engines, list_gpus
from doctor.cli.options import Json, with_options
from doctor.config.fit_settings import FORMAT, HARDWARE_SETTINGS, OUTPUT, SHARED_SETTINGS
from doctor.errors import UsageError

if TYPE_CHECKING:
    from doctor.cli.output import Output
    from doctor.facts import Fit

FILE_COLUMNS = 120


@with_options((*SHARED_SETTINGS, *HARDWARE_SETTINGS, FORMAT, OUTPUT))
def fit(
    context: typer.Context,
    verbose: Annotated[bool, typer.Option("-v", "--verbose", help="Show every card. JSON always has them.")] = False,
    json: Json = False,
    config: Annotated[
        str | None, typer.Option(metavar="FILE", help="By default, llmdoctor.toml or pyproject.toml.")
    ] = None,
    no_config: Annotated[bool, typer.Option("--no-config", help="Read no config file.")] = False,
    **given: Any,
) -> None:
    """Find the hardware that would serve a model, smallest first.

    Each row has been through the static checks, and has its launch command. For example:

    \b
      llmdoctor fit --model-id Qwen/Qwen3-8B --context 8192 --batch-size 16

    Exit status: 0 something fits, 1 nothing does, 2 the call is wrong, 3 the question was not answered.
    """
    from doctor.cli.output import EXTENSIONS, Output
    from doctor.cli.progress import progress_on_stderr
    from doctor.config.files import choose_config
    from doctor.sizing.api import find
    from doctor.sizing.prices import prices_in, typed_prices

    if context.args:
        raise UsageError(
            "fit takes options alone, and writes the launch command itself. Name the model with --model-id."
        )
    gpus, typed, file, format, outputs = (given.pop(name) for name in ("gpu", "price", "prices", "format", "output"))
    if gpus == ["list"] or given["engine"] == "list":
        (list_gpus if gpus == ["list"] else list_engines)()
        return
    chosen = choose_config(config, no_config, context.obj)
    output = Output.choose(format and FORMAT.choose(format), json, outputs, verbose, [file, chosen.path])
    if any(EXTENSIONS[each.suffix.lower()] not in FORMAT.choices for each in output.files):
        raise UsageError("--output: fit writes .txt, .json or .md.")
    prices = [*(() if file is None else prices_in(file)), *typed_prices(typed or ())]
    with progress_on_stderr() as progress:
        found = find(given, gpus or (), prices, chosen, progress, context.obj)
    _deliver(found, output)
    sys.exit(found.exit_code)


def _deliver(found: "Fit", output: "Output") -> None:
    from rich.console import Console

    from doctor.cli.files import write_whole
    from doctor.cli.output import EXTENSIONS, as_json, prepare_stdout
    from doctor.report.formats.fit_markdown import markdown
    from doctor.report.formats.fit_terminal import TerminalFit, as_text

    def rendered(format: str, verbose: bool) -> str:
        if format == "text":
            return as_text(found, FILE_COLUMNS, verbose)
        return as_json(found) if format == "json" else markdown(found, verbose)

    prepare_stdout(for_people=output.format == "text")
    for file in output.files:
        write_whole(file, rendered(EXTENSIONS[file.suffix.lower()], verbose=True))
    if output.format != "text":
        print(rendered(output.format, output.verbose), end="")
        return
    console = Console(highlight=False)
    with console.capture() as captured:
        TerminalFit(console, output.verbose).print_fit(found)
    print(captured.get(), end="")
