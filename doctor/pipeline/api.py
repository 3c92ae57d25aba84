"""The entry point for Python callers, and for the command line."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from doctor.errors import UsageError
from doctor.facts import Report
from doctor.pipeline.request import make_request
from doctor.pipeline.stages import examine
from doctor.progress import Progress
from doctor.report.redaction import redacted
from doctor.target import Target


def check(
    model_id: str | os.PathLike[str] | None = None,
    *,
    command: str | Sequence[str] = (),
    replay: str | os.PathLike[str] | None = None,
    defaults: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Report:
    """Judge a deploy. Settings are the command line's options, with underscores: `quantize="nf4"`, `depth="static"`.

    `command` is the launch command, and `defaults` are settings that it and the others override.
    A broken deploy is a report whose verdict is "fail". Only a wrong call raises, with `UsageError`.
    """
    settings["model_id"] = model_id
    words = ["sh", "-c", command] if isinstance(command, str) else [str(word) for word in command]
    if replay is None:
        host = Target.here()
        request = make_request(settings, words, defaults, host)
        return redacted(examine(request, host, progress or Progress()), request)
    if words:
        raise UsageError("--replay takes options, not a launch command.")
    from doctor.pipeline import replay as replaying

    return redacted(replaying.replay(Path(replay), settings))
