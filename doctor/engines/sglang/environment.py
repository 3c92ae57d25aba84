"""What stops or spoils SGLang from outside its flags: its variables, a proxy and FlashInfer's packages."""

import ipaddress
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from doctor.engines.common import flashinfer_versions, loading
from doctor.engines.common.variables import INTEGER, NUMBER, SWITCH, environment, malformed, variable_objection
from doctor.engines.objections import caution
from doctor.engines.parts import Choices
from doctor.engines.sglang.behaviour import SglangDeploy
from doctor.facts import Finding
from doctor.facts.stack import InstalledEngine
from doctor.small_files import text_of

DECLARATION = re.compile(r"^    (SGL\w+) = Env(Int|Float|Bool)\w*\(", re.M)
KINDS = {"Int": INTEGER, "Float": NUMBER, "Bool": SWITCH}
PORT = "SGLANG_PORT"

PROXIES = ("http_proxy", "https_proxy", "all_proxy")
NO_PROXY = "no_proxy"
USUAL_HOST, USUAL_PORT = "127.0.0.1", 30000
LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def with_environment(installed: InstalledEngine, package: Path, env: Mapping[str, str]) -> InstalledEngine:
    """Records the variables that are set and judged here, but no proxy's address, which may hold a password."""
    declared = DECLARATION.findall(text_of(package / "srt/environ.py"))
    kinds = {name: KINDS[kind] for name, kind in declared if name in env}
    proxies = {name: value and "set" for name, value in env.items() if name.lower() in PROXIES}
    exemptions = (NO_PROXY, NO_PROXY.upper()) if proxies else ()
    wanted = (*kinds, PORT, *exemptions, *flashinfer_versions.VARIABLES)
    return replace(installed, variable_kinds=kinds, env={name: env[name] for name in wanted if name in env} | proxies)


def environment_objections(deploy: SglangDeploy, choices: Choices) -> Iterator[Finding]:
    yield from _variables(deploy, choices)
    yield from _proxy(deploy)
    yield from loading.random_weights(deploy)
    if choices.placement.device == "cuda":  # its layers import FlashInfer, whichever attention it takes
        yield from flashinfer_versions.flashinfer_version_objections(deploy)


def _variables(deploy: SglangDeploy, choices: Choices) -> Iterator[Finding]:
    read, behaviour = deploy.installed.variable_kinds, deploy.behaviour
    stated = {name: value for name, value in environment(deploy).items() if value}  # it takes an empty one for unset
    needs_port = behaviour.converts_port_itself and choices.placement.split.tensor > 1  # for the ranks' message queue
    for name, kind in malformed(stated, {PORT: INTEGER} | read):
        is_fatal = behaviour.refuses_bad_variables or (name == PORT and needs_port)
        yield variable_objection(deploy, name, kind, is_fatal=is_fatal, basis="observed" if name in read else "rule")


def _proxy(deploy: SglangDeploy) -> Iterator[Finding]:
    """Warns of a proxy in the way of the request that SGLang sends itself, and without which it ends."""
    options, env = deploy.options, environment(deploy)
    flags = deploy.request.launch.flags if deploy.request.launch else ()
    if options.node_rank > 0 or "--skip-server-warmup" in flags:
        return
    host = options.host or USUAL_HOST
    host = LOOPBACK_FOR.get(host, host) if deploy.behaviour.warms_up_on_loopback else host
    own_proxy = "https_proxy" if "--ssl-certfile" in flags else "http_proxy"
    proxy = next((name for name in (own_proxy, "all_proxy") if _either_case(env, name)), None)
    if proxy and not is_exempt(host, options.port or USUAL_PORT, env):
        yield caution(
            "engine.flags",
            "warm-up-avoids-proxy",
            f"SGLang's own warm-up request, to {host}, will go through {proxy}",
            f"{NO_PROXY} does not cover that address. Unless the proxy passes the request back, SGLang ends itself.",
            fix=f"Add {host} to {NO_PROXY}.",
            subject=proxy,
        )


def _either_case(env: Mapping[str, str], name: str) -> str:
    """Looks a variable up in lower case, which wins even when it is empty, and then in upper case."""
    return env.get(name, env.get(name.upper(), ""))


def is_exempt(host: str, port: int, env: Mapping[str, str]) -> bool:
    """Reads no_proxy as `requests` does: by its own rules, and then by urllib's."""
    if _either_case(env, NO_PROXY) == "*":
        return True
    entries = (env.get(NO_PROXY) or env.get(NO_PROXY.upper(), "")).replace(" ", "").lower().split(",")
    return any(_covers(entry, host.lower(), port) for entry in entries if entry)


def _covers(entry: str, host: str, port: int) -> bool:
    try:
        address = ipaddress.IPv4Address(host)
    except ValueError:
        return host.endswith(entry) or host == entry.lstrip(".") or f"{host}:{port}".endswith(entry)
    try:
        return address in ipaddress.IPv4Network(entry, strict=False)
    except ValueError:
        return f".{host}".endswith(f".{entry.lstrip('.')}")
