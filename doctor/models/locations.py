"""Finds a model's files by its name: in a folder, on the Hub, or in the Hub's cache."""

import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from doctor.errors import UsageError, did_you_mean
from doctor.facts.model import AccessProblem, Model
from doctor.hub_settings import hub_settings
from doctor.models.source import AccessError, ModelSource
from doctor.target import Target

if TYPE_CHECKING:
    from doctor.models.hub import Hub

OBJECT_STORE = re.compile(r"(s3|gs|gcs|az|abfss?|oss|oci|redis|instance)://", re.I)


class Locations:
    def __init__(self, target: Target, takes_config_file: bool = False) -> None:
        self._target, self._takes_config_file = target, takes_config_file
        self._hub: Hub | None = None

    def close(self) -> None:
        if self._hub:
            self._hub.close()

    def split_gguf(self, model_id: str) -> tuple[str, str | None]:
        """Gives the folder or repository, and the file or quantization that is named within it."""
        if tagged := re.fullmatch(r"([\w.-]+/[\w.-]+):([\w./-]+)", model_id):
            return tagged[1], tagged[2]
        path = self._target.expand_user(model_id)
        if path.lower().endswith(".gguf") and os.path.isfile(self._target.file(path)):
            return os.path.dirname(os.path.abspath(path)), os.path.basename(path)
        return model_id, None

    def read(self, model_id: str, revision: str | None, read: Callable[[ModelSource], Model]) -> Model:
        """Calls `read` on the best source that there is. Raises AccessError when there is none."""
        if not self.is_path(model_id):
            return self._read_from_hub(model_id, revision, read)
        if revision:
            raise UsageError(f"--revision names a commit on the Hub, and {model_id} is a local path.")
        return read(self._folder(model_id))

    def is_path(self, model_id: str) -> bool:
        if "://" in model_id:
            return False
        starts_as_one = re.match(r"[.~/\\]|[A-Za-z]:[/\\]", model_id)
        spelled_as_one = starts_as_one or model_id.count("/") > 1 or model_id.lower().endswith(("/", ".gguf"))
        return bool(spelled_as_one) or os.path.exists(self._target.file(model_id))

    def hub(self) -> "Hub":
        hub_settings(self._target)  # which refuses the variables on which the Hub's library crashes as it is imported
        from doctor.models.hub import Hub  # slow to import

        self._hub = self._hub or Hub(self._target)
        return self._hub

    def _read_from_hub(self, repo: str, revision: str | None, read: Callable[[ModelSource], Model]) -> Model:
        try:
            return read(self.hub().open(repo, revision))
        except AccessError as error:
            parent = os.path.dirname(repo)
            if error.problem.kind in ("not-found", "forbidden") and parent and os.path.isdir(self._target.file(parent)):
                return read(self._folder(repo))  # a mistyped relative path, which its message now shows
            if error.problem.kind != "unreachable" or error.problem.target != repo:
                raise
            cached = read(self.hub().cached(repo, revision, otherwise=error.problem))
            if any(problem.damage == "missing" and problem.certain for problem in cached.problems):
                raise  # a partial cache says nothing about what the Hub holds
            return cached

    def _folder(self, model_id: str) -> ModelSource:
        path = self._target.file(os.path.abspath(self._target.expand_user(model_id)))
        try:
            if path.is_dir():
                return ModelSource(model_id, path)
            if self._takes_config_file and path.name == "config.json" and path.is_file():
                return ModelSource(model_id, path.parent)
            if path.exists():
                detail = f"It is a file. Name the folder that holds config.json, such as {path.parent}."
            else:
                siblings = os.listdir(path.parent) if path.parent.is_dir() else []
                detail = f"{path} does not exist.{did_you_mean(path.name, siblings)}"
        except OSError as error:
            detail = f"{path}: {error.strerror}."
        raise AccessError(AccessProblem("no-path", model_id, detail))
