"""The ports and the folder that the doctor's own copy of an engine gets, so that it disturbs no other."""

import contextlib
import socket
import tempfile

MAX_FOLDER_BYTES = 60  # the path of a Unix socket has room for about a hundred bytes


class ScratchResources(contextlib.ExitStack):
    """Free ports and a temporary folder, which the end of its `with` block removes."""

    def __init__(self) -> None:
        super().__init__()
        self._ports: set[int] = set()
        self._folder: str | None = None

    def port(self) -> int:
        """Gives a free port that it has not given before."""
        while (port := free_port()) in self._ports:
            pass
        self._ports.add(port)
        return port

    def folder(self) -> str:
        if self._folder is None:
            parent = "/tmp" if len(tempfile.gettempdir().encode()) > MAX_FOLDER_BYTES else None
            made = tempfile.TemporaryDirectory(prefix="llmdoctor-", dir=parent, ignore_cleanup_errors=True)
            self._folder = self.enter_context(made)
        return self._folder

    def filled(self, template: str) -> str:
        """Puts a port in the place of {port}, and the folder in that of {folder}."""
        text = template.replace("{port}", str(self.port())) if "{port}" in template else template
        return text.replace("{folder}", self.folder()) if "{folder}" in text else text


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])
