"""Gathers what is needed to judge and to quote an error of `from_pretrained`."""

from __future__ import annotations

import contextlib
import logging.handlers
import re
from collections.abc import Iterator
from typing import Any

import torch

from kernels_probe import loading
from kernels_probe.channel import Job
from kernels_probe.simulation.journal import CannotTell, progress

from . import names, packages

COLOUR = re.compile(r"\x1b\[[\d;]*m")
MISMATCH = re.compile(r"^(\S.*?) *\| *MISMATCH *\| *(?:Reinit due to )?(.*?) *$", re.MULTILINE)
MISMATCHES_QUOTED = 3
RECORDS_KEPT = 10_000


@contextlib.contextmanager
def explained(job: Job, config: Any) -> Iterator[None]:
    """Lets an error of the load pass, once its details are added and its cause is tested."""
    log = logging.handlers.BufferingHandler(RECORDS_KEPT)
    logger = logging.getLogger(names.PACKAGE)
    logger.addHandler(log)
    logger.setLevel(logging.WARNING)
    try:
        yield
    except Exception as error:
        if "`CONVERSION`" in str(error):
            raise CannotTell("A weight could not be converted, perhaps because it has no values.") from error
        if clash := packages.fault_behind(error):
            progress.certain_errors.append(clash)
            raise clash from None
        if "above report" in str(error):
            _quote_mismatches(error, "\n".join(record.getMessage() for record in log.buffer))
        is_in_doubt = progress.stage == "model" and not isinstance(error, ImportError)
        if is_in_doubt and _fails_without_simulation(job, config, error):
            progress.errors_seen_without_simulation.append(error)
        raise


def _quote_mismatches(error: Exception, report: str) -> None:
    """Puts the report's rows into an error that only points to them."""
    rows = sorted(MISMATCH.findall(COLOUR.sub("", report)))[:MISMATCHES_QUOTED]
    if rows:
        error.args = ("\n".join(f"{name}: {details}" for name, details in rows),)


def _fails_without_simulation(job: Job, config: Any, error: Exception) -> bool:
    """Builds the model on torch's own meta device, as a real load does first, and looks for the same error."""
    loader = loading.model_class(job, config)
    try:
        with names.WITHOUT_TOP_MODE.get()(), torch.device("meta"):
            if loader.__name__.startswith("Auto"):
                loader.from_config(config, trust_remote_code=job["trust_remote_code"])
            else:
                getattr(loader, names.BUILD_FROM_CONFIG)(config)
    except Exception as again:
        return type(again) is type(error) and str(again) == str(error)
    return False
