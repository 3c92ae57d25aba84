"""Keeps a call's secrets out of what it says before there is a report: its progress and its errors."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from doctor.errors import UsageError
from doctor.progress import Progress
from doctor.report.redaction.known_secrets import KnownSecrets
from doctor.report.redaction.secrets import without_secrets


def note_settings(settings: Mapping[str, Any], env: Mapping[str, str], secrets: KnownSecrets) -> None:
    """Notes the secrets in settings that are not yet known to be valid, and in the variables."""
    secrets.note_variables(env, named=str(settings.get("api_key_env")))
    for value in settings.values():
        if value is not None:
            secrets.note_command([str(word) for word in value] if isinstance(value, list | tuple) else [str(value)])


@contextlib.contextmanager
def hiding_in_errors(secrets: KnownSecrets) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        error.args = (without_secrets(secrets.hide(str(error))),)
        raise error from None  # a traceback would print its cause too


class RedactedProgress(Progress):
    def __init__(self, shown: Progress, secrets: KnownSecrets, yes: bool = False) -> None:
        self._shown, self._secrets, self._yes = shown, secrets, yes

    def step(self, text: str) -> None:
        self._shown.step(self._secrets.hide(text))

    def transferred(self, done: int, total: int) -> None:
        self._shown.transferred(done, total)

    def confirms_download(self, total: int) -> bool:
        return self._yes or self._shown.allows_download(total)
