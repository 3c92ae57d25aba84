"""Pulling from a real registry on loopback, with the logins that Docker and podman store."""

import base64
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import pytest

from doctor.errors import UsageError
from doctor.progress import Progress
from doctor.runners.private_places import free_port
from doctor.software.image.credentials import login_for
from doctor.software.image.reference import parse_reference
from tests.support import images
from tests.support.deploys import cli_report, finding
from tests.support.images import image, layer, opened, push

needs_registry = pytest.mark.skipif(images.lacks("docker-registry", "skopeo"), reason="needs a registry and skopeo")
HTPASSWD = "ada:$2b$04$XrJPNI55S5B1ibLhrdUarOgjfzHJ6XjoT/PpVQykWBG8uLUWZnn2q"  # the password is "sesame"
LOGIN = base64.b64encode(b"ada:sesame").decode()


@pytest.fixture
def address(tmp_path):
    with images.registry(tmp_path / "registry") as served:
        yield served


def publish(tmp_path, name, text="one", *options):
    return push(image(tmp_path / text, layer({"base": "base"}), layer({"says": text})), name, *options)


def says(name, caches, **options):
    return (opened(name, caches, **options)[1].root / "says").read_text()


class Watching(Progress):
    def __init__(self, allows=True):
        self.allows, self.asked, self.shown = allows, [], []

    def allows_download(self, total):
        self.asked.append(total)
        return self.allows

    def transferred(self, done, total):
        self.shown.append((done, total))


@needs_registry
@pytest.mark.parametrize("form", ["oci", "v2s2"])
def test_a_tag_is_resolved_each_time_and_its_layers_are_pulled_once(tmp_path, address, form):
    name, first, second = publish(tmp_path, f"{address}/acme/app:1", "one", "--format", form), Watching(), Watching()
    assert says(name, tmp_path, progress=first) == says(name, tmp_path, progress=second) == "one"
    assert first.shown[-1] == (first.asked[0],) * 2
    assert not second.asked
    publish(tmp_path, name, "two")
    assert says(name, tmp_path) == "two"


@needs_registry
def test_a_digest_that_is_cached_needs_no_registry_but_a_tag_does(tmp_path):
    with images.registry(tmp_path / "registry") as address:
        name = publish(tmp_path, f"{address}/app", "one", "--digestfile", tmp_path / "digest")
        pinned = f"{name}@{(tmp_path / 'digest').read_text()}"
        assert says(pinned, tmp_path) == says(name, tmp_path) == "one"
    assert says(pinned, tmp_path) == "one"
    assert "did not answer" in opened(name, tmp_path)[0].trouble


@needs_registry
def test_a_declined_pull_and_an_absent_tag(tmp_path, address):
    name = publish(tmp_path, f"{address}/app")
    assert "declined" in opened(name, tmp_path, progress=Watching(allows=False))[0].trouble
    with pytest.raises(UsageError, match="has no app:typo"):
        opened(f"{name}:typo", tmp_path)


@needs_registry
def test_a_layer_that_the_registry_has_altered_is_refused(tmp_path, address):
    name = publish(tmp_path, f"{address}/app")
    for stored in tmp_path.glob("registry/**/blobs/**/data"):
        if stored.read_bytes().startswith(b"\x1f\x8b"):
            stored.write_bytes(stored.read_bytes()[::-1])
    with pytest.raises(UsageError, match="does not match its digest"):
        opened(name, tmp_path)


@needs_registry
@pytest.mark.parametrize("place", [".docker/config.json", "containers/auth.json", "a helper"])
def test_a_stored_login_is_used(tmp_path, place):
    (tmp_path / "htpasswd").write_text(HTPASSWD)
    auth = {"htpasswd": {"realm": "test", "path": str(tmp_path / "htpasswd")}}
    with images.registry(tmp_path / "registry", auth=auth) as address:
        name = publish(tmp_path, f"{address}/app", "one", "--dest-creds", "ada:sesame")
        with pytest.raises(UsageError, match=f"docker login {address}"):
            opened(name, tmp_path)
        stored = {"auths": {address: {"auth": LOGIN}}}
        if place == "a helper":
            place, stored = ".docker/config.json", {"credHelpers": {address: "vault"}}
            helper = tmp_path / "docker-credential-vault"
            helper.write_text('#!/bin/sh\necho \'{"Username": "ada", "Secret": "sesame"}\'')
            helper.chmod(0o755)
        (tmp_path / place).parent.mkdir()
        (tmp_path / place).write_text(json.dumps(stored))
        assert says(name, tmp_path, PATH=str(tmp_path)) == "one"


class Gate(BaseHTTPRequestHandler):
    """Stands before the registry as a large one's front does: it wants a token, and may drop a download."""

    def do_GET(self):
        server = self.server
        server.paths.append(self.path)
        if self.path.startswith("/token"):
            return self.reply(200, b'{"token": "ticket"}')
        if self.headers["Authorization"] != "Bearer ticket":
            return self.reply(401, b"", {"WWW-Authenticate": f'Bearer realm="{server.realm}",service="s",scope="p"'})
        reply = httpx2.get(f"http://{server.behind}{self.path}", headers=dict(self.headers), trust_env=False)
        is_dropped = server.drops and server.drops in self.path
        return self.reply(reply.status_code, reply.content, sent=10 if is_dropped else None)

    def reply(self, status, body, headers=None, sent=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:sent])

    def log_message(self, *_):
        pass


@pytest.fixture
def gate(address):
    with ThreadingHTTPServer(("127.0.0.1", 0), Gate) as server:
        server.address = f"127.0.0.1:{server.server_port}"
        server.behind, server.realm, server.drops, server.paths = address, f"http://{server.address}/token", None, []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@needs_registry
def test_a_token_is_fetched_and_an_interrupted_pull_goes_on(tmp_path, address, gate):
    publish(tmp_path, f"{address}/app")
    blobs = tmp_path.glob("one/blobs/*/*")
    gate.drops = next(path.name for path in blobs if path.read_bytes().startswith(b"\x1f\x8b"))
    described, target = opened(f"{gate.address}/app", tmp_path)
    assert target is None
    assert "did not answer" in described.trouble
    gate.drops = None
    assert says(f"{gate.address}/app", tmp_path) == "one"
    assert any(path.startswith("/token?service=s") for path in gate.paths)


@needs_registry
def test_plain_http_is_for_loopback_alone(tmp_path, address, gate, monkeypatch):
    publish(tmp_path, f"{address}/app")
    monkeypatch.setattr("doctor.software.image.registry.is_loopback", lambda hostname: hostname == "127.0.0.1")
    gate.realm = f"http://localhost:{gate.server_port}/token"
    with pytest.raises(UsageError, match="plain HTTP"):
        opened(f"{gate.address}/app", tmp_path)
    assert not any(path.startswith("/token") for path in gate.paths)


@pytest.mark.parametrize("command", [(), ("vllm", "serve", "/models/m"), ("--model", "/models/m")])
def test_an_unreachable_registry_is_incomplete(tmp_path, command):
    name = f"127.0.0.1:{free_port()}/app@sha256:{'0' * 64}"
    code, report = cli_report("--gpu", "H100", "--image", name, "--", *command, env={"XDG_CACHE_HOME": str(tmp_path)})
    assert (code, report["request"]["image"]) == (3, name)
    assert "did not answer" in finding(report, "engine.packages")["evidence"][0]


@pytest.mark.parametrize(
    ("name", "key", "is_used"),
    [
        ("ubuntu", "https://index.docker.io/v1/", True),
        ("docker.io/acme/app:1", "docker.io/acme", True),
        ("acme-labs/app", "docker.io/acme", False),
        ("registry.example/app", "registry.example:5000", False),
    ],
)
def test_a_login_goes_only_to_its_own_registry(tmp_path, name, key, is_used):
    (tmp_path / "config.json").write_text(json.dumps({"auths": {key: {"auth": LOGIN}}}))
    env = dict.fromkeys(("DOCKER_CONFIG", "HOME", "XDG_RUNTIME_DIR"), os.fspath(tmp_path))
    assert login_for(parse_reference(name), env) == (("ada", "sesame") if is_used else None)
