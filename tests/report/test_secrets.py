"""A secret that a call was given is hidden by its value, and one in a log by what stands before it."""

import base64
import json
import shlex
import traceback
from itertools import count
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

import doctor
from doctor.cli.output import RENDERERS
from doctor.progress import Progress
from doctor.report.formats.annotations import annotations
from doctor.report.redaction.known_secrets import KnownSecrets
from doctor.report.redaction.redact import redacted
from tests.support.deploys import cli
from tests.support.faults import python_with

# Cases are numbered, since pytest puts a case's name in a variable, from which the doctor would learn the keys.
A, B = "Zq81x7KkWv", "Rm4t9PbYx2"


def leaked(text):
    return [key for key in (A, B) if any(key[at : at + 6].lower() in text.lower() for at in range(len(key) - 5))]


def everything_said(**settings):
    said = []

    class Listener(Progress):
        def step(self, text):
            said.append(text)

    try:
        report = doctor.check(progress=Listener(), **settings)
    except doctor.UsageError as error:
        return "\n".join([*said, *traceback.format_exception(error)])
    return "\n".join([*said, *(render(report) for render in RENDERERS.values()), *annotations(report), repr(report)])


@pytest.mark.parametrize("in_a_shell", [False, True])
@pytest.mark.parametrize(
    "words",
    [
        [f"--api-key={A},{B}"],
        [f"--api-key={A}&{B}"],
        ["--api-key", f"{A} {B}"],
        ["--api-key", f"{A}'\"\\{B}"],
        ["--api-key", f"{A}\n{B}é"],
        ["--api-key", f"/{A}+{B}="],
        ["--api-key", f"-{A}"],
        ["--api-key", f"--{A}_{B}.x=y"],
        ["--api-key", A, f"-{B}"],
        ["\u2013api-key", A],
        [f"\u2014api-key={A}"],
        ["--api\u2011key", A],
        [f"--api-key\xa0{A}"],
        ["\xa0--api-key", A],
        [f"--api-key {A}"],
        ["--api-key", f"${A}", "--served-model-name", A],
        ["--api-key", A, "--served-model-name", A],
        ["--otlp-traces-endpoint", f"https://bob:{A}/{B}@collector.example/v1"],
        ["--otlp-traces-endpoint", f"https://bob:{A}@{B}#@collector.example"],
        ["--hf-overrides", json.dumps({"api_key": A})],
        ["--max-num-seqs", json.dumps(["--api-key", A, B])],
    ],
    ids=count(),
)
def test_no_way_of_giving_a_key_shows_it(llama_8b, words, in_a_shell):
    command = ["vllm", "serve", str(llama_8b), "-tp", "3", *words]
    said = everything_said(command=shlex.join(command) if in_a_shell else command, gpu="4xL4")
    assert "FAIL" in said
    assert leaked(said) == []


@pytest.mark.parametrize(
    "line",
    [
        f"K={A}; vllm serve {{model}} --api-key $K --dtype $K",
        f"export HF_TOKEN={A}; vllm serve /$HF_TOKEN",
        f"serve --api-key {A}",
        f"docker run -e VLLM_API_KEY={A} --shm-size {A} vllm/vllm-openai",
        f"vllm serve {{model}} --api-key={A}&{B}",
    ],
    ids=count(),
)
def test_no_progress_line_or_error_shows_a_key_of_a_shell_line(llama_8b, line):
    assert leaked(everything_said(command=line.format(model=llama_8b), gpu="L4")) == []


@pytest.mark.parametrize(
    "content",
    [
        *(f"api-key: {value}" for value in (f"*{A}", f"!{A} x", f'"{A}', f"[{A}", f"{A}: {B}", f"@{A}", f"!!int {A}")),
        f"api-key: [{A}, {B}]\ndtype: {B}",
        f"hf_token: {A}\nmax-num-seqs: x{A}",
    ],
    ids=count(),
)
def test_a_key_in_the_commands_yaml_is_not_shown(tmp_path, tiny, content):
    (tmp_path / "c.yaml").write_text(content)
    said = everything_said(command=["vllm", "serve", tiny, "--config", tmp_path / "c.yaml"], gpu="L4")
    assert "is not valid YAML, at line 1" in said or "will refuse the command" in said
    assert leaked(said) == []


def test_the_parsers_own_errors_and_a_configs_hide_a_key(tmp_path):
    (tmp_path / "c.toml").write_text(f"tp = ['{A}']\ncommand = ['vllm', 'serve', '--api-key', '{A}']")
    done = [
        cli("check", "--config", tmp_path / "c.toml"),
        cli("check", "--tp", A, env={"MY_API_KEY": A}),
        cli("explain", "log", "\u2013api-key", A),
        cli("check", "--url", f"http://bob:{A}/{B}@127.0.0.1:9?x"),
        cli("check", "--gpu", "L4", "--model", "a/b", env={"HF_ENDPOINT": f"http://bob:{A}/{B}@127.0.0.1:9"}),
    ]
    assert [(each.returncode, leaked(each.stderr)) for each in done] == [(2, [])] * 5


def test_what_a_child_prints_is_hidden_though_it_is_cut(tmp_path, tiny, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", A + B)
    python = python_with(tmp_path / "p", "raise RuntimeError('x ' * 185 + os.environ['DB_PASSWORD'])")
    said = everything_said(model_id=tiny, python=python, device="cpu", depth="probe")
    assert "x [redacted]" in said
    assert leaked(said) == []


SPELLINGS = [str, repr, ascii, json.dumps, shlex.quote, quote, str.upper, lambda text: repr(json.dumps(text))]


@given(st.text("'\"\\ \n/@:%&é$-_", max_size=4), st.sampled_from(SPELLINGS), st.integers(0, 3))
def test_a_value_is_found_however_it_is_spelled_and_cut(between, spelled, cut):
    secrets = KnownSecrets()
    secrets.note_variables({"API_KEY": A + between + B})
    text = spelled(A + between + B)
    hidden = secrets.hide(f"it was {text[cut // 2 : len(text) - cut % 2]} then")
    assert leaked(hidden) == []
    assert hidden.startswith("it was ") and hidden.endswith(" then")


@pytest.mark.parametrize("kept", range(4, 11))
def test_the_start_of_a_key_is_hidden_where_a_message_was_cut(kept):
    secrets = KnownSecrets()
    secrets.note_variables({"API_KEY": A})
    assert secrets.hide(f"{'word ' * 30}'{A[:kept]}...") == f"{'word ' * 30}'[redacted]..."


def test_a_short_password_in_a_json_option_is_hidden(tiny):
    report = doctor.check(command=["vllm", "serve", tiny, "--hf-overrides", '{"db": {"password": "zq8"}}'], gpu="L4")
    assert report.request.options["overrides"] == {"db": {"password": "[redacted]"}}
    assert "zq8" not in report.to_json()


def test_a_login_is_hidden_as_http_sends_it():
    secrets = KnownSecrets()
    secrets.note_variables({"HTTPS_PROXY": f"http://bob:{A}@proxy:3128"})
    assert secrets.hide(f"sent {base64.b64encode(f'bob:{A}'.encode()).decode()}.") == "sent [redacted]."


@pytest.mark.parametrize(
    "key",
    ["a", "1", "ab c", "vllm", "EMPTY", "memory", "tokens", "bfloat16", "not-enough-memory-x9", "acmelabs-prod-71x"],
)
def test_a_short_or_common_key_is_hidden_at_its_flag_and_spoils_nothing_else(tmp_path, llama_8b, key):
    (model := tmp_path / "acmelabs-prod").symlink_to(llama_8b)
    reports = [
        doctor.check(command=["vllm", "serve", model, "--api-key", each, "xy", "--seed", "1"], gpu="L4", context="128K")
        for each in (key, A)
    ]
    assert reports[0].verdict == "fail"
    assert (reports[0].findings, reports[0].request) == (reports[1].findings, reports[1].request)
    assert "--api-key [redacted] [redacted] --seed 1" in RENDERERS["text"](reports[0])


def test_a_model_that_follows_a_token_is_shown(llama_8b):
    assert doctor.check(command=["vllm", "serve", "--hf-token", A, llama_8b], gpu="H100").request.model_id == str(
        llama_8b
    )


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (f"--api-key={A},{B} --port 1", "--api-key=[redacted] --port 1"),
        (f"--api-key={A}&{B}=x --port 1", "--api-key=[redacted] --port 1"),
        (f"VLLM_API_KEY={A};{B} vllm", "VLLM_API_KEY=[redacted] vllm"),
        (f"Namespace(api_key={A},{B}, port=1)", "Namespace(api_key=[redacted], port=1)"),
        (f"/v1?api_key={A}&model=m", "/v1?api_key=[redacted]&model=m"),
        (f"['--api-key', '{A}', '{B}', '--port', '1']", "['--api-key', [redacted], [redacted], '--port', '1']"),
        (f'"[\\"--api-key\\", \\"{A}\\"]"', '"[\\"--api-key\\", [redacted]]"'),
        (f"Command '['x', '--hf-token', '{A}']' died", "Command '['x', '--hf-token', [redacted]]' died"),
        (f"- --api-key\n  - {A}\n  - --port", "- --api-key\n  - [redacted]\n  - --port"),
        (f"--api-key {A} {B} org/model", "--api-key [redacted] [redacted] org/model"),
        (f"--api-key \\\n  {A}", "--api-key \\\n  [redacted]"),
        (f"\u2013api-key {A}", "\u2013api-key [redacted]"),
        (f"--api-key\xa0{A}", "--api-key\xa0[redacted]"),
        (f"'--api-key\\xa0{A}'", "'--api-key\\xa0[redacted]'"),
        (f"--api-key \u201c{A} {B}\u201d x", "--api-key [redacted] x"),
        (f'"--api-key" "{A}" "--port"', '"--api-key" [redacted] "--port"'),
        ("--api-key -x1 -O3", "--api-key [redacted] -O3"),
        (f"--api-key -{A} -tp 2", "--api-key [redacted] -tp 2"),
        (f"--api-key '{A}'\"'\"'{B}' x", "--api-key [redacted] x"),
        (f"api_key='{A}\\'{B}', x", "api_key=[redacted], x"),
        (f"redis://:{A}/{B}@localhost/0", "redis://[redacted]@localhost/0"),
        (f"    api-key:   [{A}, {B}", "    api-key:   [redacted]"),
    ],
    ids=count(),
)
def test_each_way_in_which_a_log_labels_a_key(text, shown):
    assert redacted(text) == shown


@pytest.mark.parametrize(
    "text",
    [
        "--api-key --port 8000",
        "'--api-key' belongs to no flag",
        "['--api-key', '--port', '8000']",
        "--max-num-batched-token=16384",
        "oci://localhost:5000/models/llm@sha256:0123",
        "api_key=None, hf_token=None",
        "the token, the key, and the secret, are not set",
    ],
)
def test_what_only_stands_near_a_label_is_left(text):
    assert redacted(text) == text


def test_a_key_that_a_log_labels_once_is_hidden_where_it_does_not(tmp_path):
    (tmp_path / "log").write_text(
        f"args:\n  - --api-key\n  - {A}\napi-key: *{B}\nTraceback (most recent call last):\n"
        f"ValueError: found undefined alias '{B}' after {A}\n"
    )
    done = cli("explain", tmp_path / "log", "--json")
    assert "found undefined alias" in done.stdout
    assert leaked(done.stdout) == []
