"""Takes secrets, and the names of people and machines, out of whatever is about to be shown."""

import os
import re
import shlex
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec

from doctor.engines.registry import installed_engines
from doctor.facts import Launch, Request
from doctor.report.identities import names_in, without_homes
from doctor.report.secrets import HIDDEN, follows_secret_flag, is_secret, known_secrets, without_secrets
from doctor.workloads.docker import variables_in
from doctor.workloads.wrappers import ASSIGNMENT

T = TypeVar("T")

# Of the variables that a launch command sets, those whose values may be shown. Each engine adds its own.
PUBLIC_VARIABLE = re.compile(r"(CUDA|NVIDIA|HIP|ROCR|HSA|NCCL|OMP|(PY)?TORCH|BNB|TRITON|HF)_\w+|\w*PATH")
# Their values are the doctor's own words, which a replay depends on.
VOCABULARY = {
    *("status", "depth", "depth_requested", "depth_reached", "verdict", "kind", "engine", "device", "dtype", "vendor"),
    *("method", "model_type", "task", "layers", "role", "source", "format", "root_cause", "caused_by", "cause", "os"),
    *("owner", "arch", "origin", "mig", "damage", "chosen_by", "fail_on", "outcome", "dtypes", "flags", "packages"),
    *("architectures", "dropped_architectures", "model_types", "quantizations", "gpu_code", "tensors", "limited_by"),
    *("compute_mode", "choices", "attention", "quantize", "transformers_quantizers", "basis", "rule"),
    *("defect", "gfx_target", "unread_files", "stage"),
}
PLACES = ("companions", "volumes", "weight_files")  # dictionaries whose keys are paths


def redacted(value: T, request: Request | None = None, context: str = "") -> T:
    """`context` is text that is not shown, but may tell which words are names."""
    plain = msgspec.to_builtins(value)
    return msgspec.convert(_Redactor(plain, request or Request(), context).scrub(plain), type(value))


def _is_public(variable: str) -> bool:
    engines = installed_engines().values()
    return bool(PUBLIC_VARIABLE.fullmatch(variable)) or any(each.command_line.is_public(variable) for each in engines)


def _typed_variables(launch: Launch) -> list[tuple[str, str]]:
    """Lists the variables in a container's command, which keeps even those that are overruled or unset later."""
    if not launch.container:
        return []
    image = launch.container.image
    inside = launch.prefix[launch.prefix.index(image) :] if image in launch.prefix else ()
    assigned = (ASSIGNMENT.fullmatch(word) for word in inside)
    return [*variables_in(launch.container.options), *((each[1], each[2]) for each in assigned if each)]


def _texts(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for name, item in value.items() if isinstance(value, dict) else ((key, item) for item in value):
            if name not in VOCABULARY:
                yield from _texts(item, name)


class _Redactor:
    """What is seen to be a secret or a name in one place is taken out of every other."""

    def __init__(self, value: Any, request: Request, context: str) -> None:
        text, launch = "\n".join(set(_texts(value))), request.launch or Launch()
        command, variables = (*launch.prefix, *launch.arguments), {k: v for k, v in launch.env.items() if v}
        settings = [*variables.items(), *_typed_variables(launch)]
        self._private = {name for name, _ in settings if is_secret(name) or not _is_public(name)}
        secrets = dict.fromkeys(known_secrets({**os.environ, **variables}, command, request.api_key_env), HIDDEN)
        for name, setting in settings:
            if setting and name in self._private:
                secrets |= {f"{name}={form}": f"{name}={HIDDEN}" for form in (setting, shlex.quote(setting))}
                secrets[shlex.quote(f"{name}={setting}")] = f"{name}={HIDDEN}"
        names = names_in(f"{text}\n{context}", command)
        self._words = {word: label for word, label in (names | secrets).items() if word in text}
        patterns = (
            re.escape(word) if word in secrets else rf"(?<![^\W_]){re.escape(word)}(?![^\W_])"
            for word in sorted(self._words, key=len, reverse=True)
        )
        self._known = re.compile("|".join(patterns) or "(?!)")

    def scrub(self, value: Any, key: str = "") -> Any:
        if isinstance(value, str):
            is_check_id = key in ("id", "ignore") and re.fullmatch(r"[a-z]+\.[a-z_]+", value)
            return value if is_check_id else self._text(value)
        if isinstance(value, dict):
            return {self._text(k) if key in PLACES else k: self._entry(k, item, key) for k, item in value.items()}
        if isinstance(value, list | tuple):
            is_command = key in ("arguments", "prefix", "options")
            hidden = [is_command and follows_secret_flag(value, position) for position in range(len(value))]
            return [HIDDEN if hide else self.scrub(item, key) for item, hide in zip(value, hidden, strict=True)]
        return value

    def _entry(self, name: str, item: Any, parent: str) -> Any:
        if not isinstance(item, str):
            return item if name in VOCABULARY else self.scrub(item, name)
        if (parent == "env" and name in self._private) or (parent == "config" and is_secret(name, item)):
            return HIDDEN
        return item if name in VOCABULARY and "/" not in item else self.scrub(item, name)

    def _text(self, text: str) -> str:
        text = without_homes(without_secrets(text.encode(errors="replace").decode()))
        return self._known.sub(lambda found: self._words[found[0]], text)
