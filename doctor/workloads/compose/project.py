"""A project's files as one model, with `.env`, `extends` and `include` worked in."""

from collections.abc import Mapping, Sequence
from functools import cached_property, reduce
from pathlib import Path

from doctor.errors import UsageError
from doctor.workloads.compose.merging import merged, normalised, without_resets
from doctor.workloads.compose.values import Folder, Value, documents_in
from doctor.workloads.compose.variables import Variables, read_env_file
from doctor.workloads.declared import Variable, content_of, text_of
from doctor.workloads.deploy_file import DeployFile
from doctor.workloads.placeholders import revealed
from doctor.workloads.unknown import Unknown

MAX_REFERENCES = 100  # to other files, which also ends a circle of them
MAX_BASES = 50  # that one service extends, through each other
INCLUDED = ("services", "volumes", "configs", "secrets")


class Project:
    def __init__(self, files: Sequence[DeployFile], env: Mapping[str, str]) -> None:
        first = files[0]
        here = Folder(Path.cwd(), "")
        folder = Folder(first.path.absolute().parent, str(Path(first.name).parent)) if first.path else here
        self.files = tuple(files)
        self.parts: set[Path] = set()  # the files that it includes or extends
        self._references = 0
        callers = {"PWD": Variable(str(folder.path))} | {name: Variable(value) for name, value in env.items()}
        self.variables = _with_dot_env(folder, callers)
        documents = [each for file in files for each in documents_in(file.content, file.name, folder, self.variables)]
        if not documents:
            raise UsageError(f"{first.name} is empty.")
        self.model = self._model(documents)

    @cached_property
    def services(self) -> dict[str, Value]:
        return self.model["services"].entries()

    @property
    def stands_alone(self) -> bool:
        """Tells whether Compose would take it without a file before it."""
        return all(map(has_image, self.services.values()))

    def _model(self, documents: Sequence[Value]) -> Value:
        return without_resets(reduce(merged, map(self._resolved, documents)))

    def _resolved(self, document: Value) -> Value:
        services = {name: self._extended(document, name) for name in document["services"].entries()}
        document = document.holding(document.entries() | {"services": document["services"].holding(services)})
        for entry in document["include"].items():
            included = self._included(entry)
            shared = {key: included[key] for key in INCLUDED if included[key]}
            document = merged(document.holding(shared), document)
        return document

    def _extended(self, document: Value, name: str, within: tuple[tuple[str, str], ...] = ()) -> Value:
        service = normalised(document["services"][name])
        if not (extends := service["extends"]):
            return service
        here = (document.file, name)
        if here in within or len(within) > MAX_BASES:
            extends.refuse("goes round in a circle, or through too many services")
        if isinstance(extends.value, dict) and (file := extends["file"]):
            document = self._documents(file, file.origin.folder.around(file.text()), file.origin.variables)[0]
        base = extends.field("service").text()
        if base not in (document["services"].value or {}):
            extends.refuse(f"names the service {revealed(base)}, which {document.file} does not have")
        inherited = self._extended(document, base, (*within, here))
        return merged(inherited, service, ("services", name))

    def _included(self, entry: Value) -> Value:
        paths = entry.field("path").one_or_more() or entry.refuse("needs a path")
        options = entry if isinstance(entry.value, dict) else entry.holding({})
        folder = entry.origin.folder.around(paths[0].text())
        if options["project_directory"]:
            folder = Folder(*entry.origin.folder.file(options["project_directory"].text()))
        variables = outer = entry.origin.variables
        if not options["env_file"]:
            variables = _with_dot_env(folder, outer)
        for file in options["env_file"].one_or_more():
            _, name, content = _named_file(file)
            variables = {**variables, **read_env_file(text_of(content), name, variables), **outer}
        return self._model([document for path in paths for document in self._documents(path, folder, variables)])

    def _documents(self, reference: Value, folder: Folder, variables: Variables) -> list[Value]:
        self._references += 1
        if self._references > MAX_REFERENCES:
            reference.refuse(f"goes round in a circle, or through more than {MAX_REFERENCES} files")
        path, name, content = _named_file(reference)
        self.parts.add(path)
        return documents_in(content, name, folder, variables) or reference.refuse(f"names {name}, which is empty")


def has_image(service: Value) -> bool:
    return bool(service["image"] or service["build"] or service["provider"])


def _named_file(reference: Value) -> tuple[Path, str, bytes]:
    if isinstance(written := revealed(reference.text()), Unknown):
        reference.refuse(written.problem)
    if "://" in written or written.startswith("git@"):
        reference.refuse("names a remote file, which is not fetched. Give the output of `docker compose config`")
    path, name = reference.origin.folder.file(written)
    if (content := content_of(path, f"{reference.source}: {name}")) is None:
        reference.refuse(f"names {name}, which cannot be read")
    return path, name, content


def _with_dot_env(folder: Folder, outer: Variables) -> Variables:
    path, name = folder.file(".env")
    return {**read_env_file(text_of(content_of(path, name) or b""), name, outer), **outer}
