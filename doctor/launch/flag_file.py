"""A YAML file of further flags, as some engines take with --config."""

import json
from pathlib import Path

from doctor.errors import UsageError


def flags_in_file(path: Path) -> list[str]:
    import yaml  # slow to import

    try:
        content = yaml.safe_load(path.read_bytes()) or {}
    except OSError as error:
        raise UsageError(f"The command's --config {path} cannot be read: {error.strerror}.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"The command's --config {path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise UsageError(f"The command's --config {path} must hold `flag: value` lines.")
    return [word for key, value in content.items() for word in _as_words(key, value)]


def _as_words(key: object, value: object) -> list[str]:
    if value is None or value is False:
        return []
    if value is True:
        return [f"--{key}=true"]
    items = value if isinstance(value, list) else [value]
    return [f"--{key}={json.dumps(item, default=str) if isinstance(item, dict) else item}" for item in items]
