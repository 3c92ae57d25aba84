"""Finds the names and the addresses of people and machines."""

import contextlib
import getpass
import os
import re
import socket
from collections.abc import Iterator, Sequence

from doctor.engines.registry import installed_engines
from doctor.report.redaction.public import is_common_word, is_figure, is_public_host

HOME = re.compile(r"(?<![\w.-])(?:(?:/var|/mnt/\w+|/export)?/(?:home|Users)/|[A-Za-z]:\\+Users\\+)([^/\\\s'\":]+)")
PLACES = re.compile(
    r"""://(?:[^/\s]*@)?([\w.-]+)                                       # an address
      | \b(?P<user>[a-z_][\w.-]{0,64})@([\w.-]+)(?::\ ?[~/]|\ [^\s\]]+\][$\#]|\ \S+\ %)  # a shell's prompt
      | (?<![\w.-])([\w.-]+):\d+:\d+\ \[\d+\]\ (?:[\w./:]+\ )?NCCL
      | \d\d:\d\d:\d\d\ ([\w.-]+)\ (?:kernel|[\w-]+\[\d+\]):            # syslog
      | (?i:(?<![a-z])(?:host(?:name)?|[-_]addr(?:ess)?|comm_id|ip))(?:['"]?(?:=|:\ )['"]|=)([\w.-]+)
      | --(?:[a-z-]{1,64}-)?(?:host(?:name)?|addr(?:ess)?)\ +([\w.-]+)""",
    re.X,
)
# After these words comes a host, unless it is a plain word, with no digit, dash or dot in it.
IN_PROSE = re.compile(
    r"""(?: \b(?:[Hh]ost(?:name)?|[Nn]ode(?:[\ _]?[Nn]ame|List)?)\ {0,12}[:=]\ ?(?=['"]?[a-zA-Z.]{0,64}[\d-])
          | \b(?:[Rr]esolve|[Cc]onnect(?:ing|ion|ed)?\ to|lookup|dial\ tcp|[Oo]n\ (?:host|node)|ssh|ping)
            (?:\ host(?:name)?:?)?\ \(?
        )['"]?(?:[\w.-]{1,64}@)?((?=[a-zA-Z]*(?:\d|[.-]\w))[a-zA-Z\d][a-zA-Z\d.-]*[a-zA-Z\d])(?![\w/(-]|\.\w)""",
    re.X,
)
DOTTED = re.compile(r"(?<![\w.-])(?:[a-z\d][a-z\d-]{0,62}\.){1,10}[a-z]{2,12}(?![\w(-]|\.\w)", re.I)
EMAIL = re.compile(r"(?<![\w.%+-])[\w.%+-]{1,64}(?:@|%40)(?:[\w-]{1,63}\.){1,10}([a-zA-Z]{2,24})(?![\w(]|\.\w)")
NOT_A_DOMAIN = re.compile(r"service|socket|target|timer|py|so|json|ya?ml|txt|png|gguf|safetensors|weight|bias")
PRIVATE_LABELS = {"internal", "intranet", "intra", "corp", "lan", "local", "localdomain", "svc", "arpa", "private"}
PUBLIC_ENDINGS = {"com", "org", "edu", "gov", "uk", "de", "fr", "ch", "eu", "cn", "jp", "kr", "au", "ca", "nl"}
AMBIGUOUS_ENDINGS = {"net", "io", "ai", "dev", "co", "cloud", "tech", "example"}  # modules end in these too
MODULE = re.compile(r"(self|args|config|threading|torch|google\.protobuf|ray|vllm|transformers|tensorflow|os|env)\.")
IMAGE_PATH = re.compile(r"(:\d+)?/[\w./-]{1,200}(:\w|@sha256:)")
PUBLIC_LINK = re.compile(r"(?<=://)[\w.-]+")
# They name nobody, and are too common in reports to take out.
IMPERSONAL = re.compile(
    r"root|user|admin|ubuntu|debian|app|runner|docker|container|models?|server|gpu|cuda|python|test|main|dev|none|data"
    r"|llama|torch|transformers|triton|nvidia|(llm)?doctor|numpy|flash|cache|host|self\..*|args\..*"
    r"|localhost|127\.0\.0\.1|0\.0\.0\.0|host\.(docker|containers)\.internal|(svc\.)?cluster\.local|git@.*",
    re.I,
)


def without_homes(text: str) -> str:
    home = os.path.expanduser("~").rstrip("/\\")
    if len(home) > 1 and home in text:
        text = re.sub(rf"(?<![\w.-]){re.escape(home)}(?![\w.-])", "~", text)
    return HOME.sub("~", text)


def names_in(text: str, command: Sequence[str]) -> dict[str, str]:
    """Maps each name of a person or a machine to its replacement. This machine's and user's are always there."""
    text = f"{text}\n{' '.join(command)}"
    found = (*_candidates(text), *((name, "[host]") for name in _bare_hosts(text)), *_emails(text))
    return {name: label for name, label in found if len(name) > 2 and not _is_impersonal(name, label)}


def public_hosts_in(text: str) -> list[tuple[int, int]]:
    """Gives the span of the host in each public link, of which somebody's name may happen to be a part."""
    return [found.span() for found in PUBLIC_LINK.finditer(text) if is_public_host(found[0])]


def _is_impersonal(name: str, label: str) -> bool:
    if label == "[host]" and (is_public_host(name) or is_common_word(name)):
        return True
    return name.lower() in installed_engines() or bool(IMPERSONAL.fullmatch(name))


def _emails(text: str) -> Iterator[tuple[str, str]]:
    return ((found[0], "[email]") for found in EMAIL.finditer(text) if not NOT_A_DOMAIN.fullmatch(found[1]))


def _bare_hosts(text: str) -> Iterator[str]:
    """Yields the hosts that stand in no URL."""
    yield from (name for name in IN_PROSE.findall(text) if not is_figure(name) or name.count(".") == 3)
    for found in DOTTED.finditer(text):
        if _is_host(found[0].lower(), text[found.end() : found.end() + 256]):
            yield found[0]
            first = found[0].partition(".")[0]
            if first[-1].isdigit() and not is_figure(first) and ".svc" not in found[0]:  # a pod is named for its model
                yield first


def _is_host(name: str, following: str) -> bool:
    """Tells a domain name from a module, a file, a version, a label's prefix and an image's registry."""
    *labels, ending = name.split(".")
    is_unlike_code = _is_unlike_code(name, following)
    if IMAGE_PATH.match(following) or (MODULE.match(name) and not is_unlike_code and ".svc" not in name):
        return False
    if ending in PRIVATE_LABELS:
        return is_unlike_code or (len(labels) > 1 if ending == "local" else ending != "private")
    if ending not in PUBLIC_ENDINGS | AMBIGUOUS_ENDINGS or any(label.isdigit() for label in labels):
        return False
    if PRIVATE_LABELS.intersection(labels):
        return True
    return len(labels) > 1 and not following.startswith("/") and (is_unlike_code or ending in PUBLIC_ENDINGS)


def _is_unlike_code(name: str, following: str) -> bool:
    return bool(re.search(r"-|[a-z]\d", name) or re.match(r":\d{2,5}\b", following))


def _candidates(text: str) -> Iterator[tuple[str, str]]:
    host = socket.gethostname()
    yield from ((name, "[host]") for name in (host, host.partition(".")[0]))
    with contextlib.suppress(KeyError, OSError):  # a container's user often has no name
        yield getpass.getuser(), "[user]"
    yield from ((name, "[user]") for name in HOME.findall(text))
    for found in PLACES.finditer(text):
        yield from ((name, "[user]" if name == found["user"] else "[host]") for name in found.groups() if name)
