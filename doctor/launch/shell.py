"""Takes `sh -c`, `env` and their kin off a command. Nothing is run."""

import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from doctor.errors import UsageError

SHELLS = ("sh", "bash", "dash", "zsh", "ash")
TRANSPARENT = ("exec", "nohup", "time", "command", "tini", "dumb-init", "sudo", "--")
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.S)
WORD = r"""(?:[^\s;&|<>'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+"""
PIECE = re.compile(rf"(?P<skip>#[^\n]*|[\d&]?[<>]+&?\s*{WORD})|(?P<end>[;&|\n]+)|(?P<word>{WORD})|(?P<odd>\S)", re.S)
EXPANSION = re.compile(
    r"""(?P<quote>["'])|\\.|(?P<command>\$\(|`)|\$\{(?P<braced>\w+)(?::?-(?P<default>[^}]*))?\}|\$(?P<bare>\w+)|.""",
    re.S,
)


@dataclass
class Unwrapped:
    words: list[str]
    env: dict[str, str | None] = field(default_factory=dict)
    folder: str | None = None
    activate: str | None = None
    skipped: list[str] = field(default_factory=list)


def unwrap(words: Sequence[str], env: Mapping[str, str], is_server: Callable[[Sequence[str]], bool]) -> Unwrapped:
    found = Unwrapped(list(words))
    if len(words) == 1 and " " in words[0].strip():  # the whole command, in quotes
        found.words = ["sh", "-c", *words]
    while True:
        _strip_prefixes(found)
        if found.words[:2] == ["uv", "run"]:
            del found.words[:2]
            _activate(found, os.path.join(env.get("UV_PROJECT_ENVIRONMENT", ".venv"), "bin/activate"), env)
        script = _script(found.words)
        if script is None:
            return found
        _enter(found, script, env, is_server)


def _activate(found: Unwrapped, script: str, env: Mapping[str, str]) -> None:
    found.activate = os.path.abspath(os.path.join(found.folder or "", os.path.expanduser(script)))
    found.env["PATH"] = os.path.dirname(found.activate) + os.pathsep + env.get("PATH", "")


def _strip_prefixes(found: Unwrapped) -> None:
    words, in_env = found.words, False
    while words:
        if assigned := ASSIGNMENT.fullmatch(words[0]):
            found.env[assigned[1]] = assigned[2]
        elif in_env and words[0] in ("-u", "--unset") and words[1:]:
            found.env[words.pop(1)] = None
        elif words[0] in ("env", "/usr/bin/env", "/bin/env"):
            in_env = True
        elif os.path.basename(words[0]) not in TRANSPARENT:
            return
        del words[0]


def _script(words: list[str]) -> str | None:
    if not words or os.path.basename(words[0]) not in SHELLS:
        return None
    return next((words[n + 1] for n, word in enumerate(words[:-1]) if re.fullmatch(r"-[a-z]*c[a-z]*", word)), None)


def _enter(found: Unwrapped, script: str, env: Mapping[str, str], is_server: Callable[[Sequence[str]], bool]) -> None:
    """Leaves the server's command in `found`, with what the commands before it set."""
    for raw in _commands(script):
        visible = {name: value for name, value in {**env, **found.env}.items() if value is not None}
        step = Unwrapped([word for each in raw for word in _expanded(each, visible)])
        if step.words[:1] == ["export"]:
            del step.words[0]
        _strip_prefixes(step)
        if not step.words or is_server(step.words) or step.words[:2] == ["uv", "run"] or _script(step.words):
            found.env |= step.env
            if step.words:
                found.words = step.words
                return
        elif step.words[0] == "unset":
            found.env |= dict.fromkeys(step.words[1:])
        elif step.words[0] == "cd" and step.words[1:]:
            found.folder = os.path.join(found.folder or "", os.path.expanduser(step.words[1]))
        elif step.words[0] in ("source", ".") and step.words[-1].endswith("bin/activate"):
            _activate(found, step.words[-1], visible)
        elif step.words[0] != "set":
            found.skipped.append(step.words[0])
    raise UsageError("The shell line starts no server that llmdoctor knows. Give the engine's own command after --.")


def _commands(script: str) -> list[list[str]]:
    commands: list[list[str]] = [[]]
    for piece in PIECE.finditer(re.sub(r"\\\r?\n", " ", script)):
        if piece["odd"]:
            raise UsageError(f"The shell line has a {piece['odd']} that is never closed.")
        if piece["end"]:
            commands.append([])
        elif piece["word"]:
            commands[-1].append(piece["word"])
    return list(filter(None, commands))


def _expanded(word: str, env: Mapping[str, str]) -> list[str]:
    """shlex removes the quotes, but knows nothing of variables."""
    text, quote = "", ""
    for piece in EXPANSION.finditer(word):
        name = piece["braced"] or piece["bare"]
        if piece["quote"] and quote in ("", piece["quote"]):
            quote = "" if quote else piece["quote"]
        if quote == "'" or not (name or piece["command"]):
            text += piece[0]
        elif piece["command"]:
            raise UsageError(f"The shell line runs a command to get a value ({word}). Put the value in its place.")
        elif name not in env and piece["default"] is None and not ASSIGNMENT.match(word):
            raise UsageError(f"The shell line uses ${name}, which is not set.")
        else:
            value = env.get(name) or piece["default"] or ""
            splits = not quote and not ASSIGNMENT.match(word)
            text += shlex.join(value.split()) if splits else f"{quote}{shlex.quote(value)}{quote}"
    return shlex.split(text)
