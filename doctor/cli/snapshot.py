"""llmdoctor snapshot."""

from pathlib import Path

import click

from doctor.cli.options import FILE


@click.command()
@click.option("-o", "--output", metavar="FILE", type=FILE, help="By default, standard output.")
def snapshot(output: Path | None) -> None:
    """Describe this machine as JSON, for `check --machine`."""
    from doctor.cli.files import ensure_writable, write_whole
    from doctor.cli.output import as_json, prepare_stdout
    from doctor.facts import Snapshot
    from doctor.observe.machine import ask_driver, observe_machine
    from doctor.report.documents import stamp
    from doctor.report.redaction import redacted
    from doctor.target import Target

    if output:
        ensure_writable(output)
    target = Target.here()
    with ask_driver(target) as driver:
        text = as_json(redacted(Snapshot(**stamp(), machine=observe_machine(driver, target))))
    if output:
        write_whole(output, text)
    else:
        prepare_stdout(for_people=False)
        print(text, end="")
