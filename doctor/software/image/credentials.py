"""The login that `docker login` or `podman login` has stored for a registry."""

import base64
import os
import re
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from doctor.software.image.errors import BadImage
from doctor.software.image.reference import DOCKER_HUB, Reference, registry_called

HELPER_SECONDS = 60
DOCKER_HUB_KEY = f"https://index.{DOCKER_HUB}/v1/"


class Login(NamedTuple):
    username: str
    secret: str


class _Entry(Struct):
    auth: str = ""
    username: str = ""
    password: str = ""
    identitytoken: str = ""


class _File(Struct, rename="camel"):
    auths: dict[str, _Entry] | None = None
    cred_helpers: dict[str, str] | None = None
    creds_store: str | None = None


class _HelperAnswer(Struct, rename="pascal"):
    username: str
    secret: str


def login_for(reference: Reference, env: Mapping[str, str]) -> Login | None:
    for path in filter(os.path.isfile, _files(env)):
        try:
            login = _login_in(msgspec.json.decode(Path(path).read_bytes().strip() or b"{}", type=_File), reference, env)
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise BadImage(f"the logins in {path} cannot be read ({type(error).__name__}).") from None
        if login:
            return login
    return None


def _files(env: Mapping[str, str]) -> Iterator[str]:
    """Yields them in podman's order, which ends with Docker's file."""
    home = env.get("HOME") or os.path.expanduser("~")
    yield env.get("REGISTRY_AUTH_FILE", "")
    runtime = env.get("XDG_RUNTIME_DIR")
    yield f"{runtime}/containers/auth.json" if runtime else f"/run/containers/{os.getuid()}/auth.json"
    yield f"{env.get('XDG_CONFIG_HOME') or f'{home}/.config'}/containers/auth.json"
    yield f"{env.get('DOCKER_CONFIG') or f'{home}/.docker'}/config.json"


def _login_in(file: _File, reference: Reference, env: Mapping[str, str]) -> Login | None:
    helpers = {_scope(key): helper for key, helper in (file.cred_helpers or {}).items()}
    helper = helpers.get(reference.registry) or file.creds_store
    if helper and (login := _ask_helper(helper, reference.registry, env)):
        return login
    entries = {_scope(key): entry for key, entry in (file.auths or {}).items()}
    whole = f"{reference.registry}/{reference.repository}/"
    scope = max((scope for scope in entries if whole.startswith(f"{scope}/")), key=len, default=None)
    if scope is None:
        return None
    entry = entries[scope]
    username, _, password = base64.b64decode(entry.auth).decode().partition(":")
    secret = entry.identitytoken or password or entry.password
    return Login(username or entry.username, secret) if secret else None


def _scope(key: str) -> str:
    """Gives the scope of a login. Docker's keys may be addresses, whose path is idle. podman's may name a namespace."""
    if address := re.match(r"https?://([^/]+)", key):
        return registry_called(address[1])
    host, slash, namespace = key.rstrip("/").partition("/")
    return registry_called(host) + slash + namespace


def _ask_helper(helper: str, registry: str, env: Mapping[str, str]) -> Login | None:
    """Asks a credential helper for a login. One that is absent or has none leaves public images readable."""
    server = DOCKER_HUB_KEY if registry == DOCKER_HUB else registry
    command = [f"docker-credential-{helper}", "get"]
    try:
        done = subprocess.run(command, input=server.encode(), capture_output=True, env=env, timeout=HELPER_SECONDS)
        answer = msgspec.json.decode(done.stdout, type=_HelperAnswer)
    except (OSError, subprocess.TimeoutExpired, msgspec.DecodeError):
        return None
    return Login(answer.username, answer.secret) if answer.secret else None
