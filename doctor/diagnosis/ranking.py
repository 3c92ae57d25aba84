"""Ranks the settings that are not defaults by how likely each is to have a part in a failure."""

import re
from collections.abc import Sequence

from doctor.diagnosis.settings import Line, LoggedDeploy, Setting
from doctor.diagnosis.subjects import subjects
from doctor.engines.registry import engine_named
from doctor.launch.command_line import is_among

# These stand in the names of many settings, and in most tracebacks.
_COMMON = {"enable", "disable", "max", "num", "size", "model", "config", "path", "mode", "use", "server", "api", "run"}


def ranked(deploy: LoggedDeploy, error: str, causes: Sequence[str]) -> list[Setting]:
    """Puts first those that the error or its frames name, then those that bear on the suspects, then the unusual."""
    line = engine_named(deploy.engine).command_line if deploy.engine else None
    said = set(_words(error)) - _COMMON - {deploy.engine}
    bearing = [subjects().settings[cause] for cause in causes if cause in subjects().settings]

    def weight(setting: Setting) -> tuple[bool, float, int, int]:
        own = set(_words(setting.name)) - _COMMON - {deploy.engine}
        is_quoted = any(len(value) > 2 and _holds(error, value) for value in setting.values)
        share = len(own & said) / max(len(own), 1)
        bears = [len(bearing) - place for place, each in enumerate(bearing) if re.search(each, setting.name, re.I)]
        return is_quoted or share == 1, share if share >= 0.5 else 0, max(bears, default=0), _rarity(setting, line)

    weights = {setting: weight(setting) for setting in deploy.settings}
    return sorted((each for each in weights if any(weights[each])), key=weights.__getitem__, reverse=True)


def _rarity(setting: Setting, line: Line | None) -> int:
    """Gives 0 for a setting that changes nothing that is judged, 1 for one that most deploys have, and else 2."""
    if line is None or line.name_of(setting.name) in line.settings:
        return 1
    return 0 if is_among(line.as_flag(setting.name), line.harmless) else 2


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z][a-z\d]+", text.lower())


def _holds(text: str, value: str) -> bool:
    return bool(re.search(rf"(?<![\w.]){re.escape(value)}(?!\w)", text, re.I))
