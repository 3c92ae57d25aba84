"""The programs that a command starts, through its wrappers, its scripts and its container."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from doctor.errors import UsageError
from doctor.workloads.command.docker import RUNTIMES, is_container_command, prefix_of, read_run
from doctor.workloads.command.hpc_containers import action_of, read_apptainer
from doctor.workloads.command.options import leading_options
from doctor.workloads.command.scripts import SHEBANG, SHELL_OPTIONS_WITH_VALUES, SHELLS, Feed, Script, scripts_of
from doctor.workloads.command.source_map import SourceMap
from doctor.workloads.command.sourced_files import ScriptFiles
from doctor.workloads.command.wrappers import UNREAD, unwrapped
from doctor.workloads.unknown import require_known
from doctor.workloads.workload import Workload

# A server's name among their words starts nothing.
ONLY_MENTION = re.compile(
    r"echo|printf|cat|tee|logger|[ef]?grep|rg|sed|awk|p(grep|kill|idof)|killall|ps|which|type|command|test|man"
    r"|alias|c?make|ninja|git|cp|mv|ln|rm|ls|chmod|chown|install|tar|curl|wget|pip3?|apt(-get)?|brew|systemctl|journalctl|:"
    r"|shellcheck|shfmt|head|tail|wc|diff|stat|file|touch|dos2unix|scp|rsync|(md5|sha\d+)sum|\["
)
LONGEST_START = 100  # words, up to the image of a long `docker run`
MAX_SCRIPTS = 100  # inside each other, or side by side
MAX_LEVELS = 8  # of files that call each other
ASKS_ONLY = {"--help", "-h", "--version"}
IN_A_SCRIPT = "The command runs {}, which starts a server. Give each server's own command after --, by itself."

# Whether an engine is started by this command or, where one is given, by this image's entrypoint.
IsServer = Callable[[Sequence[str], str | None], bool]


class _Place(NamedTuple):
    """Where a command is in one script."""

    number: int
    after: frozenset[int]


class Program(NamedTuple):
    workload: Workload
    places: tuple[_Place, ...] = ()  # in each script around it, from the outermost
    in_script: bool = False  # so it may be any of several commands, rather than the entrypoint's arguments
    input: str = ""
    fed: Feed = Feed()
    written: Mapping[str, Feed] = {}
    source_map: SourceMap = SourceMap()

    @property
    def image(self) -> str | None:
        container = self.workload.container
        return container.image if container and not self.in_script else None

    def may_follow(self, earlier: "Program") -> bool:
        pairs = zip(earlier.places, self.places, strict=False)
        return next((first.number in second.after for first, second in pairs if first != second), False)


class CommandReader:
    """Follows a command into the scripts and the container that it starts."""

    def __init__(self, env: Mapping[str, str], is_server: IsServer, files: ScriptFiles | None = None) -> None:
        """Sets up the reader. With `files`, it also follows the files that are called, and evaluates conditions."""
        self._env, self._is_server, self._files = env, is_server, files
        self._scripts = 0
        self._searched: set[Script] = set()

    def programs(self, program: Program) -> Iterator[Program]:
        workload = unwrapped(program.workload, self._env)
        is_wrapped_in_container = workload.container is not program.workload.container  # by srun, with no entrypoint
        program = program._replace(workload=workload, in_script=program.in_script or is_wrapped_in_container)
        if script := _script_of(workload.command) or _mounted_script(workload):
            require_known(() if self._files else script[:1])
            name = script[1] if script[1:] else workload.command[0]
            yield from self.in_script(program, Script(name, script[0], script[2:]))
        elif is_container_command(workload.command) and not workload.container:
            yield from self._in_docker(program)
        elif (action := action_of(workload.command)) and not workload.container:
            started = read_apptainer(workload, self._env)
            yield from self.programs(program._replace(workload=started, in_script=action == "exec"))
        elif called := self._called(program):
            yield from self.in_script(program, called)
        elif workload.command or not program.in_script:
            yield program

    def _in_docker(self, program: Program) -> Iterator[Program]:
        try:
            started = read_run(program.workload, self._env)
        except UsageError:
            if not self._files:
                raise
            yield program  # one container that cannot be read does not hide the script's other servers
            return
        for inner in self.programs(program._replace(workload=started, in_script=False)):
            yield inner._replace(workload=replace(inner.workload, prefix=prefix_of(inner.workload, started)))

    def _called(self, program: Program) -> Script | None:
        """Gives the script that a command runs, if it is in sight and the script has not written it itself."""
        path, *arguments = called_file(program.workload.command) or [""]
        if not self._files or not path or program.workload.absolute(path) in program.written:
            return None
        script = self._files.script(path, program.workload, program.source_map.source.file)
        is_shell = script and (
            path != program.workload.command[0] or path.endswith(".sh") or SHEBANG.match(script.text)
        )
        is_recursive = len(program.places) > MAX_LEVELS
        return script._replace(arguments=tuple(arguments)) if script and is_shell and not is_recursive else None

    def in_script(self, shell: Program, script: Script) -> Iterator[Program]:
        from doctor.workloads.command.shell.script import commands_in  # most commands need no parser

        self._scripts += 1
        if self._scripts > MAX_SCRIPTS:
            raise UsageError(f"There are too many scripts to follow: the limit is {MAX_SCRIPTS}.")
        for number, command in enumerate(commands_in(script, shell.workload, self._env, shell.source_map, self._files)):
            places = (*shell.places, _Place(number, command.after))
            written = {**shell.written, **command.written}
            yield from self.programs(
                Program(command.workload, places, True, command.input, command.fed, written, command.source_map)
            )

    def refuse_hidden_server(self, program: Program) -> None:
        """Looks for a server behind a program that is not read through, such as mpirun, ssh, tmux or a script."""
        command = program.workload.command
        name = os.path.basename(command[0]) if command else ""
        if not name or name.startswith("-") or ONLY_MENTION.fullmatch(name):
            return
        only_names_container = name in RUNTIMES and "exec" not in command and not is_container_command(command)
        if only_names_container:
            return
        if mentions_server(" ".join([*command[1:], program.input]), self._is_server):
            require_known(command[:1])
            runs = command[1:2] if command[1:2] in (("run",), ("exec",)) else ()
            raise UsageError(UNREAD.format(" ".join([name, *runs])))
        for script in scripts_of(program.workload, program.fed, program.written, self._env):
            if self._starts_server(script, program):
                raise UsageError(IN_A_SCRIPT.format(script.name))

    def _starts_server(self, script: Script, runner: Program) -> bool:
        if script in self._searched or len(self._searched) >= MAX_SCRIPTS:
            return False
        self._searched.add(script)
        try:
            inside = list(self.in_script(runner, script))
        except UsageError:  # a script that only prepares need not be one that the doctor can follow
            return mentions_server(without_comments(script.text), self._is_server)
        for program in inside:
            if not self._is_server(program.workload.command, program.image):
                self.refuse_hidden_server(program)
            elif not ASKS_ONLY.intersection(program.workload.command):
                return True
        return False


def called_file(command: tuple[str, ...]) -> tuple[str, ...]:
    """Gives what may be the path of a script that the command runs, followed by its arguments."""
    if command and os.path.basename(command[0]) in SHELLS:
        options, operands = leading_options(command[1:], SHELL_OPTIONS_WITH_VALUES.__contains__)
        return () if any(option.name in ("-n", "-s") for option in options) else operands
    return command if command and (command[0].endswith(".sh") or command[0].startswith("./")) else ()


def _script_of(command: tuple[str, ...]) -> tuple[str, ...]:
    """Gives the script of `sh -c`, followed by its arguments from $0 on."""
    if not command or os.path.basename(command[0]) not in SHELLS:
        return ()
    flag = next((place for place, word in enumerate(command) if re.fullmatch(r"-[a-z]*c[a-z]*", word)), len(command))
    rest = command[flag + 1 :]
    while rest and re.fullmatch(r"--|[-+][a-z]+", rest[0]):
        rest = rest[2:] if rest[0].endswith("o") else rest[1:]
    return rest


def _mounted_script(workload: Workload) -> tuple[str, ...]:
    """Gives the script that a command runs from among its definition's files, followed by its arguments from $0 on."""
    if not workload.files or not workload.command:
        return ()
    by_shell = os.path.basename(workload.command[0]) in SHELLS
    words = leading_options(workload.command[1:], lambda name: name == "-o")[1] if by_shell else workload.command
    text = workload.files.get(workload.absolute(words[0])) if words else None
    is_for_a_shell = text and (by_shell or SHEBANG.match(text) or not text.startswith("#!"))
    return (text, *words) if text and is_for_a_shell else ()


def mentions_server(text: str, is_server: IsServer) -> bool:
    words = tuple(re.findall(r"""[^\s'";&|()\\]+""", text))
    return any(_starts_server(words[start : start + LONGEST_START], is_server) for start in range(len(words)))


def _starts_server(words: tuple[str, ...], is_server: IsServer) -> bool:
    if is_container_command(words):
        return any(is_server((), word) for word in words)
    # A program's name with no flag after it is more likely a file or a service.
    is_only_a_name = is_server(words[:1], None) and not "".join(words[1:2]).startswith("-")
    return is_server(words, None) and not is_only_a_name


def without_comments(text: str) -> str:
    return re.sub(r"(?<!\S)#.*", "", text)
