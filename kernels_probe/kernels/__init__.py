"""Single kernels, each compared with float32 arithmetic on the CPU over the very same inputs."""

from __future__ import annotations

import importlib
import math
import traceback
from collections.abc import Callable

import torch

from kernels_probe.channel import Job, emit
from kernels_probe.kernels.reference import Outcome, Unavailable


def run(job: Job) -> None:
    """Runs one probe and reports its error. `kind` names a module beside this one, and a function in it."""
    if job["device"].startswith("cuda"):
        torch.cuda.set_device(job["device"])  # some kernels run on the current device, wherever their tensors are
    torch.manual_seed(0)
    try:
        result, reference, tolerance = _outcome(job)
    except Unavailable as reason:
        emit("kernel", skipped=str(reason))
    else:
        error = float((result.float().cpu() - reference).norm() / reference.norm())
        emit("kernel", error=error if math.isfinite(error) else None, tolerance=tolerance)


def _outcome(job: Job) -> Outcome:
    module, _, name = job["kind"].partition(".")
    probe: Callable[[Job], Outcome] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    try:
        with torch.no_grad():
            return probe(job)
    except (TypeError, AttributeError) as error:
        if _arose_in_an_import(error):
            raise
        if "_OpNamespace" not in str(error):
            said = " ".join(str(error).split())[:200]
            raise Unavailable(f"this release has another interface ({said})") from error
        missing = str(error)
    # An engine may only log that its compiled operators did not load. Loading them again brings out the reason.
    for extension in job.get("extensions", ()):
        importlib.import_module(extension)
    raise RuntimeError(f"The engine has not loaded its compiled operators: {missing}")


def _arose_in_an_import(error: BaseException) -> bool:
    """Tells whether an error arose during an import, which means that the package is broken."""
    return any(frame.f_code.co_name == "<module>" for frame, _ in traceback.walk_tb(error.__traceback__))
