"""The variables that a deploy file sees: those of --env, and none of the caller's otherwise."""

import re
from collections.abc import Iterable, Mapping

from doctor.errors import UsageError
from doctor.report.secrets import HIDDEN, is_secret


def given_variables(entries: Iterable[str], callers: Mapping[str, str]) -> dict[str, str]:
    """Reads each NAME=VALUE of --env. A NAME alone takes the caller's value."""
    variables = {}
    for entry in entries:
        name, has_value, value = entry.partition("=")
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise UsageError("--env takes NAME or NAME=VALUE, with a name of letters, digits and underscores.")
        if not has_value and name not in callers:
            raise UsageError(f"--env {name}: that variable is not set here. Set it, or write --env {name}=VALUE.")
        variables[name] = value if has_value else callers[name]
    return variables


def with_secrets_hidden(variables: Mapping[str, str]) -> dict[str, str]:
    """Hides each secret's value, since a file could cut it into pieces that no redaction would know."""
    return {name: HIDDEN if value and is_secret(name.upper()) else value for name, value in variables.items()}
