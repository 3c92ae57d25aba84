"""The entry point for Python callers, and for the command line."""

import os
from typing import Any

from doctor.facts import Report
from doctor.pipeline.settings import make_request
from doctor.pipeline.stages import examine
from doctor.progress import Progress
from doctor.report.redaction import redacted


def check(
    model_id: str | os.PathLike[str] | None = None, *, progress: Progress | None = None, **settings: Any
) -> Report:
    """Judge a deploy. Settings are the command line's options, with underscores: `quantize="nf4"`, `depth="static"`.

    A broken deploy is a report whose verdict is "fail". Only a wrong call raises, with `UsageError`.
    """
    return redacted(examine(make_request({"model_id": model_id, **settings}), progress or Progress()))
