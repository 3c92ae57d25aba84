"""llmdoctor snapshot."""

from pathlib import Path
from typing import Annotated

import typer


def snapshot(
    output: Annotated[
        str | None, typer.Option("-o", "--output", metavar="FILE", help="By default, standard output.")
    ] = None,
) -> None:
    """Describe this machine as JSON, for `check --machine`."""
    from doctor.cli.files import require_writable, write_whole
    from doctor.cli.output import as_json, prepare_stdout
    from doctor.facts.report import Snapshot
    from doctor.machines.local import ask_driver, observe_machine
    from doctor.report.documents import stamp
    from doctor.report.redaction.redact import redacted
    from doctor.target import Target

    if output is not None:
        require_writable(Path(output), wanted="snapshot")
    target = Target.here()
    with ask_driver(target) as driver:
        text = as_json(redacted(Snapshot(**stamp(), machine=observe_machine(driver, target))))
    if output is not None:
        write_whole(Path(output), text)
    else:
        prepare_stdout(for_people=False)
        print(text, end="")
