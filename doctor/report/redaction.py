"""Takes secrets, and the names of people and machines, out of whatever is about to be shown."""

import contextlib
import getpass
import os
import re
import shlex
import socket
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import msgspec

from doctor.facts import Request

T = TypeVar("T")

HIDDEN = "[redacted]"
SECRET_NAME = (
    r"(?i:(?<![a-z])(?:(?:api|access|auth|hf)?(?:token|key)|hft|secret|passw(?:or)?d|credentials?|auth|sig(?:nature)?))"
)
SECRET_VARIABLE = re.compile(rf"{SECRET_NAME}(_ID)?$|SECRET|PASSWORD|_PASS$")
SECRET_FLAG = re.compile(rf"--?[\w-]*?{SECRET_NAME}")
# Names that end as a secret's would, in messages about tokenizers and dictionaries.
HARMLESS = r"(?i:(?<![eb]os_)(?<!pad_)(?<!unk_)(?<!sep_)(?<!cls_)(?<!mask_)(?<!per_)(?<!per )(?<!first ))"
NOT_PROSE = r"(?i:(?<=[_-]key)|(?<=[_-]token)|(?<=password)|(?<=secret))"
QUOTED_OR_BARE = r"""(?:'[^']*'|"[^"]*"|\[[^\]]*\]|[^\s'",;&)}]+)"""
SECRETS = re.compile(
    r"\b(?:hf_|api_org_|gh[pousr]_|github_pat_|glpat-|xox[abp]-|sk-|nvapi-|AKIA|ASIA|AIza)(?=[\w-]*[A-Z\d]|\w{24})[\w-]{16,}"
    r"|\beyJ[\w-]{8,}\.[\w-]+\.[\w-]+|(?<=://)[^/\s]+(?=@)"
    r"|(?P<scheme>\b(?:Bearer|Basic) +)[\w.~+/=-]{8,}"
    rf"|(?P<flag>(?<![\w-])--?(?:[\w-]{{0,40}}[-_])?{SECRET_NAME} +)(?!-){QUOTED_OR_BARE}"
    rf"""|(?P<key>{HARMLESS}{SECRET_NAME}(?:_ID)?(?:=|['"] ?[:=] ?|{NOT_PROSE}: )(?:Some\(\s*)?)"""
    rf"(?!None\b|null\b|Bearer |Basic ){QUOTED_OR_BARE}"
)
HOME = re.compile(r"(?<![\w.-])(?:(?:/var|/mnt/\w+|/export)?/(?:home|Users)/|[A-Za-z]:\\+Users\\+)([^/\\\s'\":]+)")
# Where logs name their machine: an address, a shell's prompt, NCCL, syslog and a dump of settings.
HOSTS = re.compile(
    r"://(?:[^/\s]*@)?([\w.-]+)|\b(?P<user>[a-z_][\w.-]*)@([\w.-]+):[~/]|([\w.-]+):\d+:\d+ \[\d+\] (?:[\w./:]+ )?NCCL"
    r"""|\d\d:\d\d:\d\d ([\w.-]+) (?:kernel|[\w-]+\[\d+\]):|\b(?:host(?:name)?|master_addr)['"]?(?:=|: )['"]([\w.-]+)"""
)
PUBLIC = re.compile(
    r"localhost|127\.0\.0\.1|0\.0\.0\.0|(.*\.)?(huggingface\.co|hf\.co|github\.com|pytorch\.org|nvidia\.com|vllm\.ai)"
)
# Accounts and machines that are called this name nobody, and the words are too common to take out.
NOBODY = re.compile(
    r"root|user|admin|ubuntu|debian|app|runner|docker|container|model|models|server|gpu|cuda|python|test|main|dev"
)
ORDINARY_VARIABLE = re.compile(
    r"(CUDA|NVIDIA|NCCL|OMP|(PY)?TORCH|VLLM|SGL(ANG)?|LLAMA_ARG|GGML|BNB|TRITON|HF|MAX|TGI)_\w+|\w*PATH|MODEL_ID|QUANTIZE|DTYPE|NUM_SHARD|ATTENTION|PORT"
)
# Their values are the doctor's own words, which a replay depends on.
VOCABULARY = {
    *("status", "depth", "depth_requested", "depth_reached", "verdict", "kind", "engine", "device", "dtype", "vendor"),
    *("method", "model_type", "task", "layers", "role", "source", "format", "root_cause", "caused_by", "cause", "os"),
    *("owner", "arch", "origin", "mig", "damage", "chosen_by", "fail_on", "outcome", "dtypes", "flags", "packages"),
    *("architectures", "dropped_architectures", "model_types", "quantizations", "gpu_code", "tensors", "limited_by"),
    *("compute_mode", "attention", "quantize", "transformers_quantizers"),
}
PLACES = ("companions", "volumes", "weight_files")  # dictionaries whose keys are paths


def redacted(value: T, request: Request | None = None) -> T:
    plain = msgspec.to_builtins(value)
    return msgspec.convert(_Redactor(plain, request).scrub(plain), type(value))


def _texts(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for name, item in value.items() if isinstance(value, dict) else ((key, item) for item in value):
            if name not in VOCABULARY:
                yield from _texts(item, name)


class _Redactor:
    """What is seen to be a name in one place is taken out of every other."""

    def __init__(self, value: Any, request: Request | None) -> None:
        text = "\n".join(set(_texts(value)))
        launch_env = (
            {name: given for name, given in request.launch.env.items() if given} if request and request.launch else {}
        )
        self._private = {
            name for name in launch_env if SECRET_VARIABLE.search(name) or not ORDINARY_VARIABLE.fullmatch(name)
        }
        words = dict.fromkeys(_secrets({**os.environ, **launch_env}, request), HIDDEN)
        for name in self._private:
            words |= dict.fromkeys(
                (f"{name}={form}" for form in (launch_env[name], shlex.quote(launch_env[name]))), f"{name}={HIDDEN}"
            )
        for name, label in _names(text):
            if (
                len(name) > 2
                and not NOBODY.fullmatch(name.lower())
                and not PUBLIC.fullmatch(name)
                and not _is_product(name)
            ):
                words.setdefault(name, label)
        self._words = {word: label for word, label in words.items() if word in text}
        longest_first = sorted(self._words, key=len, reverse=True)
        whole = (
            re.escape(word) if HIDDEN in self._words[word] else rf"(?<![^\W_]){re.escape(word)}(?![^\W_])"
            for word in longest_first
        )
        self._known = re.compile("|".join(whole) or "(?!)")
        home = os.path.expanduser("~").rstrip("/\\")
        self._home = re.compile(rf"(?<![\w.-]){re.escape(home)}(?![\w.-])" if len(home) > 1 else "(?!)")

    def scrub(self, value: Any, key: str = "") -> Any:
        if isinstance(value, str):
            return value if key in ("id", "ignore") and re.fullmatch(r"[a-z]+\.[a-z_]+", value) else self._text(value)
        if isinstance(value, dict):
            return {
                self._text(name) if key in PLACES else name: self._entry(name, item, key)
                for name, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [HIDDEN if _follows_secret_flag(value, n) else self.scrub(item, key) for n, item in enumerate(value)]
        return value

    def _entry(self, name: str, item: Any, parent: str) -> Any:
        is_secret = (
            name in self._private
            if parent == "env"
            else parent == "config" and re.search("auth_token|api_key|^(hf_)?token$", name)
        )
        if is_secret and isinstance(item, str):
            return HIDDEN
        is_own_word = name in VOCABULARY and not (isinstance(item, str) and "/" in item)
        return item if is_own_word else self.scrub(item, name)

    def _text(self, text: str) -> str:
        text = text.encode(errors="replace").decode()
        if len(text) > 8:
            text = SECRETS.sub(lambda found: (found["scheme"] or found["flag"] or found["key"] or "") + HIDDEN, text)
        text = HOME.sub("~", self._home.sub("~", text))
        return self._known.sub(lambda found: self._words[found[0]], text)


def _is_product(name: str) -> bool:
    return bool(
        re.fullmatch(r"vllm|tgi|sglang|llama|torch|transformers|triton|nvidia|llmdoctor|doctor|numpy", name, re.I)
    )


def _follows_secret_flag(words: list[Any] | tuple[Any, ...], position: int) -> bool:
    """A flag may take several keys."""
    for word in reversed(words[: position + 1][-8:]):
        if not isinstance(word, str) or word.startswith("-"):
            return isinstance(word, str) and word is not words[position] and bool(SECRET_FLAG.fullmatch(word))
    return False


def _secrets(env: Mapping[str, str], request: Request | None) -> Iterator[str]:
    named = request.api_key_env if request else None
    values = [value.strip() for name, value in env.items() if SECRET_VARIABLE.search(name) or name == named]
    if request and request.launch:
        words = [piece for word in (*request.launch.prefix, *request.launch.arguments) for piece in word.split("=", 1)]
        values += [word for n, word in enumerate(words) if _follows_secret_flag(words, n)]
    return (value for value in values if len(value) >= 6 and not value.startswith("/"))


def _names(text: str) -> Iterator[tuple[str, str]]:
    host = socket.gethostname()
    yield from ((name, "[host]") for name in (host, host.partition(".")[0]))
    with contextlib.suppress(KeyError, OSError):  # a container's user often has no name
        yield getpass.getuser(), "[user]"
    yield from ((name, "[user]") for name in HOME.findall(text))
    for found in HOSTS.finditer(text):
        yield from ((name, "[user]" if name == found["user"] else "[host]") for name in found.groups() if name)
