"""Credentials in commands, internal hosts and email addresses are hidden, and public links and ordinary text are not."""

import time
from itertools import count

import pytest

import doctor
from doctor.report.redaction.known_secrets import KnownSecrets
from doctor.report.redaction.redact import redacted
from tests.support.deploys import cli

PASSWORD = "Zq81x7KkWv"
HELP = "https://errors.pydantic.dev/2.11/v/missing"


@pytest.mark.parametrize(
    "command",
    [
        "curl -u me:{} localhost",
        "curl -sSfu me:{} localhost",
        "curl -ume:{}",
        "/usr/bin/curl -X POST \\\n  --user 'me:a b {}' localhost",
        "curl --user=me:'a {}'",
        "curl -U me:{}",
        "curl -H 'Content-Type: text/plain; charset=utf-8' -d '{{\n}}' -u me:my-curl{}",
        "curl -u {}: localhost",
        "curl --oauth2-bearer {}",
        "curl --cert client.pem:{}",
        "Command '['curl', '-u', 'me:{}', 'localhost']' died",
        '"[\\"curl\\", \\"-u\\", \\"me:{}\\"]"',
        "- curl\n  - -u\n  - me:{}",
        "curl \u2013u me:{}",
        "http -a me:{} localhost",
        "docker login -u me -p {} localhost",
        "helm registry login localhost -p={}",
        "echo {} | docker login -u me --password-stdin",
        "skopeo copy --src-creds me:{} a b",
        "ctr images pull --user me:{} a",
        "sshpass -p {} ssh localhost",
        "mysql -uroot -p{}",
        "MYSQL_PWD={} mysql",
        "GITHUB_PAT={}",
        "redis-cli -a {} ping",
        "wandb login --relogin {}",
        "aws configure set aws_secret_access_key {}",
        "mc alias set store http://localhost me {}",
        "machine localhost login me password {}",
        "requests.get(url, auth=('me', '{}'))",
    ],
    ids=count(),
)
def test_a_commands_credential_is_hidden(command):
    assert PASSWORD not in redacted(command.format(PASSWORD))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("no route to db.corp.internal:5432.", "no route to [host]:5432."),
        ("vllm-0.serving.svc.cluster.local runs vllm-0.11.0", "[host] runs vllm-0.11.0"),
        ("gpu-17.prod.acme.com died, so gpu-17 is out", "[host] died, so [host] is out"),
        ("ip-10-0-1-5.ec2.internal", "[host]"),
        ("wget files.corp.acme.io/model.tar", "wget [host]/model.tar"),
        ("Could not resolve host: buildbox7", "Could not resolve host: [host]"),
        ("failed to connect to (10.2.3.4, 29500)", "failed to connect to ([host], 29500)"),
        ("  host      : dgx-a-03", "  host      : [host]"),
        ("ask <jo.smith+ml@acme.co.uk>.", "ask <[email]>."),
        ("?user=jo%40gmail.com", "?user=[email]"),
        (f"http://pydantic:80 failed: {HELP}", f"http://[host]:80 failed: {HELP}"),
        ("https://wiki.acme.com/gpu", "https://[host]/gpu"),
        ("https://pytorch.org.acme.com/", "https://[host]/"),
    ],
)
def test_hosts_and_addresses_are_hidden(text, shown):
    assert redacted(text) == shown


@pytest.mark.parametrize(
    "text",
    [
        HELP,
        "See https://docs.python.org/3/library/multiprocessing.html or https://docs.ray.io/en/latest.",
        "https://kubernetes.io/docs/home/ and docs.nvidia.com and https://peft.readthedocs.io",
        "docker run -u 1000:1000 --user root:root -p 8000:8000 image",
        "podman run --user 1000:1000 image",
        "curl localhost && python -u serve.py",
        "curl localhost\npython -u serve.py",
        "docker login localhost; mkdir -p models",
        "mysql -p database",
        "threading.local() in google.protobuf.internal and torch.distributed.elastic",
        "transformer_blocks.0.ff.net and blocks.0.ff.net and scipy.io and torchvision.io.image",
        "vllm 0.6.1.dev and nvidia-curand 10.3.7.77 in ~/.local/lib and values-prod.local.yaml",
        "nvidia.com/gpu.product and node.acme.com/pool",
        "registry.corp.internal/ml/server:1.2",
        "vllm@llama.service and git@github.com:vllm-project/vllm and x@self.weight",
        "cannot connect to the server on node 3",
        "host = socket.gethostname(); node: ast.AST; host = psutil.virtual_memory(); app.models.private",
        "http://backend:8000 has no attention backend",
    ],
)
def test_public_links_and_ordinary_text_are_kept(text):
    assert redacted(text) == text


def test_explain_hides_them_in_every_format_and_keeps_the_help_link(tmp_path):
    (tmp_path / "log").write_text(
        "+ curl -u me:swordfish models.corp.internal\nTraceback (most recent call last):\n"
        '  File "serve.py", line 1, in main\n'
        f"RuntimeError: models.corp.internal refused swordfish, ask jo@acme.com or see {HELP}\n"
    )
    files = [tmp_path / f"out.{suffix}" for suffix in ("json", "md", "xml")]
    done = cli("explain", tmp_path / "log", *(word for file in files for word in ("-o", file)))
    for text in (done.stdout, *(file.read_text().replace("\\", "") for file in files)):
        assert [word for word in ("swordfish", "corp.internal", "acme.com", "jo@") if word in text] == []
        assert HELP in text


def test_a_check_hides_them_too(tiny):
    line = f"curl -u me:{PASSWORD} localhost; vllm serve {tiny} --served-model-name {PASSWORD} jo@acme.com db7.acme.lan"
    shown = doctor.check(command=line, gpu="L4").to_json()
    assert [word for word in (PASSWORD, "acme.com", "acme.lan") if word in shown] == []


def hidden(secret, text):
    secrets = KnownSecrets()
    secrets.note_variables({"API_KEY": secret})
    return secrets.hide(text)


@pytest.mark.parametrize("secret", ["zq8", "k9$x", "tiger", "yardsticks", "zebrafish"])
def test_a_secret_that_is_no_common_word_is_hidden_where_nothing_names_it(secret):
    assert hidden(secret, f"refused {secret}, twice") == "refused [redacted], twice"


@pytest.mark.parametrize("secret", ["the", "4096", "H100", "fp16", "128k", "EMPTY", "memory", "mor", "0.9"])
def test_a_secret_that_reads_as_ordinary_text_spoils_none(secret):
    text = "the H100 has EMPTY memory for 4096 of 128k tokens in fp16 at 0.9"
    assert hidden(secret, text) == text


@pytest.mark.parametrize("piece", ["curl ", "curl -u ", "a.", "a-", "a@", "host: a", "echo a --password-stdin", "'"])
def test_a_long_log_of_near_misses_takes_little_time(piece):
    start = time.process_time()
    redacted("short", context=piece * (200_000 // len(piece)))
    assert time.process_time() - start < 5
