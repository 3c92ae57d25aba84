"""An engine's own files that define a model. Each stands for the client that would make the model of it."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from doctor.facts.source import Definition, Source
from doctor.workloads.deploy_file import DeployFile, Reading, Server
from doctor.workloads.workload import Workload


@dataclass(frozen=True)
class ModelFiles:
    names: str  # a pattern
    command: Callable[[str], Sequence[str]]  # from a file's path

    def takes(self, path: str) -> bool:
        return bool(re.fullmatch(self.names, os.path.basename(path)))

    def recognises(self, file: DeployFile) -> bool:
        return file.path is not None and self.takes(file.name)

    def read(self, files: Sequence[DeployFile], reading: Reading) -> list[Server]:
        return [
            Server(
                definition=Definition(name=file.name, form="model", source=Source(file.name, 1)),
                workload=Workload(command=tuple(self.command(os.path.abspath(file.name)))),
            )
            for file in files
        ]
