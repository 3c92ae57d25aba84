"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer


def option(*names: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


Text = str | None
Format = Annotated[Text, option("--format", metavar="KIND", help="text, json, markdown or junit.")]
Json = Annotated[bool, option("--json", help="The same as --format json.")]
Outputs = Annotated[
    list[Path] | None, option("--output", "-o", metavar="FILE", help="Also write it, as .txt, .json, .md or .xml.")
]
