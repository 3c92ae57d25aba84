"""The variables that a deploy file sees: those of --env, and none of the caller's otherwise."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from doctor.errors import UsageError
from doctor.facts.base import some_of
from doctor.report.redaction.secrets import HIDDEN, is_secret

if TYPE_CHECKING:
    from doctor.workloads.deploy_file import Server
    from doctor.workloads.readers import FilesByReader

WITH_DEFAULT = re.compile(rb"\$\{([A-Za-z_]\w*):?[-=+]")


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


def defaults_taken(servers: "Sequence[Server]", files: "FilesByReader", given: Mapping[str, str]) -> list[str]:
    """Gives a note that names the variables for which the servers' files have a default."""
    holders = {server.definition.source.file for server in servers if server.definition.form != "kubernetes"}
    contents = (file.content for own in files.values() for file in own if file.name in holders)
    found = (name.decode() for content in contents for name in WITH_DEFAULT.findall(content))
    names = [name for name in dict.fromkeys(found) if name not in given]
    return [f"Not given with --env, so the files' own values count: {some_of(names)}."] if names else []
