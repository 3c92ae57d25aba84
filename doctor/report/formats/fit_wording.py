"""The phrases and the table that the formats of `fit` share."""

import shlex
from collections.abc import Sequence

from doctor.facts.base import GIB, counted, size
from doctor.facts.fit import Fit, FitRow, Shortfall
from doctor.facts.plan import assumed_release

REFUSALS_SHOWN = 4
FIGURES = ("Memory", "Price", "Context", "Holds")  # the columns that are aligned to the right


def headline(fit: Fit) -> str:
    if fit.findings:
        return "The model could not be read"
    if not fit.rows:
        return "Nothing that was tried will serve it" if fit.verdict == "fail" else "The question was not answered"
    order = "Cheapest" if fit.rows[0].price is not None else "Smallest"
    return f"{order} first, but {fit.engine} was never asked: `check` a row's command"


def overview(fit: Fit) -> dict[str, str]:
    lines = {
        "model": fit.model_id,
        "engine": f"{fit.engine} {fit.engine_version or ''}".strip(),
        "note": fit.assumed_version and assumed_release(fit.engine, fit.assumed_version),
        "load": fit.context and f"{counted(fit.sequences, 'sequence')} of {fit.context:,} tokens",
        "config": fit.found_config and fit.found_config.notice,
    }
    return {label: text for label, text in lines.items() if text}


def rows_shown(fit: Fit, verbose: bool) -> list[FitRow]:
    return [row for row in fit.rows if verbose or row.is_featured]


def commands(rows: Sequence[FitRow]) -> dict[str, int]:
    """Numbers the launch commands, since many rows share one."""
    return {command: number for number, command in enumerate(dict.fromkeys(row.command for row in rows), start=1)}


def table(rows: Sequence[FitRow]) -> dict[str, list[str]]:
    """Gives the cells of each column that has any."""
    numbers = commands(rows)
    cells = [_cells(row, numbers[row.command]) for row in rows]
    return {title: [each[title] for each in cells] for title in cells[0] if any(each[title] for each in cells)}


def _cells(row: FitRow, command_number: int) -> dict[str, str]:
    return {
        "GPUs": row.gpu,
        "Memory": f"{row.memory_bytes / GIB:,.0f} GiB",
        "Price": "" if row.price is None else _price(row.price),
        "Precision": row.precision + ("*" if row.at_load else ""),
        "Context": f"{row.max_context:,}",
        "Holds": f"{row.sequences:,}",
        "Verdict": row.verdict + (", tight" if row.is_tight else ""),
        "Run": f"[{command_number}]",
        "Next smaller": _in_brief(row.next_smaller) if row.next_smaller else "",
    }


def _price(amount: float) -> str:
    return f"{amount:,.2f}" if round(amount, 2) == amount else f"{amount:,}"


def _in_brief(short: Shortfall) -> str:
    if short.sequences:
        return f"{short.gpu} holds {short.sequences:,}"
    if short.lacking_bytes:
        return f"{short.gpu} lacks {size(short.lacking_bytes)}" + ("" if short.gpu.startswith("1x") else " each")
    return f"{short.gpu} is tight" if short.only_just else f"{short.gpu}: {short.cause}"


def warnings(rows: Sequence[FitRow], verbose: bool) -> list[str]:
    """Lists each warning once, with the rows that it is about."""
    about: dict[str, list[FitRow]] = {}
    for row in rows:
        for sentence in (*row.warnings, *(row.not_checked if verbose else ())):
            about.setdefault(sentence, []).append(row)
    return [
        sentence if len(those) == len(rows) > 1 else f"{', '.join(dict.fromkeys(row.gpu for row in those))}: {sentence}"
        for sentence, those in about.items()
    ]


def refusals(fit: Fit, verbose: bool) -> list[str]:
    """Lists the hardware that will not do. A short report does so only if its table has every row."""
    if not verbose and not all(row.is_featured for row in fit.rows):
        return []
    first_with: dict[str, Shortfall] = {}
    for each in fit.refused:
        first_with.setdefault(each.reason, each)
    shown = fit.refused if verbose or fit.rows else list(first_with.values())
    return [f"{each.gpu} in {each.precision}: {each.reason}" for each in shown[: None if verbose else REFUSALS_SHOWN]]


def closing(fit: Fit, verbose: bool) -> list[str]:
    """Gives the notes, and what there is beyond the table."""
    rows = rows_shown(fit, verbose)
    lines = ["* The engine makes it from the stored weights, at load."] if any(row.at_load for row in rows) else []
    lines += fit.notes
    if len(rows) < len(fit.rows):
        lines.append(f"{len(rows)} of {len(fit.rows)} rows; -v shows every card.")
    elif len(refusals(fit, verbose)) < len(fit.refused):
        lines.append("-v shows the most that was tried of every card.")
    if rows:
        check = shlex.join(["llmdoctor", "check", "--gpu", "GPUS", *fit.check_options, "--", "COMMAND"])
        lines.append(f"Static checks only. A row's report: {check}")
    return lines
