"""Pieces of Markdown, in which text from a model, a file or a log stays text."""

import re
from collections.abc import Collection, Iterable, Sequence

from doctor.report.formats.wording import printable

# Whatever could start markup, HTML, a link, a mention or a formula.
ACTIVE = re.compile(r"[\\`*_\[\]<>|&#~$@!]|(?<=\w):(?=//)|(?<=www)\.|^[-+=]|(?<=^\d)[.)]")


def escaped(text: str) -> str:
    return ACTIVE.sub(lambda found: f"\\{found[0]}", printable(text).strip())


def code_block(command: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", command))])
    return f"{fence}sh\n{printable(command)}\n{fence}"


def bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {escaped(item)}" for item in items)


def table(columns: Sequence[str], rows: Iterable[Sequence[str]], to_the_right: Collection[str] = ()) -> str:
    header, *body = (f"| {' | '.join(map(escaped, cells))} |" for cells in (columns, *rows))
    rule = "".join("|--:" if column in to_the_right else "|---" for column in columns)
    return "\n".join([header, f"{rule}|", *body])
