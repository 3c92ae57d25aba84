"""Holds the reading of Compose files to that of the real `docker-compose config`."""

import json
import shutil
import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from doctor.errors import UsageError
from doctor.workloads.unknown import Unknown
from tests.support.declared import servers, write

COMPOSE = shutil.which("docker-compose")
pytestmark = pytest.mark.skipif(not COMPOSE, reason="needs docker-compose, which `make tools` installs")
CALLERS = {"SET": "one two", "EMPTY": "", "SHARED": "caller"}
GENERATED = settings(max_examples=40, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
PROJECT = {
    ".env": "SHARED=file\nexport TAG=v0.11.0 # a comment\nQUOTED=\"a\\tb $TAG \\$x\"\nRAW='$TAG'\nYAML: style\n",
    "llm.env": 'FROM_FILE=${SHARED}\nOVERRULED=no\nLINES="a\nb"\nSET\n',
    "common/base.yaml": """
services:
  base:
    image: vllm/vllm-openai:${TAG}
    volumes: [./models:/models, ./old:/cache]
    environment: {INHERITED: yes, DROPPED: 1, TRUTH: True}
    shm_size: 1g
""",
    "part/.env": "PART=own\nTAG=ignored\n",
    "part/compose.yaml": "services: {part: {image: 'lmsysorg/sglang:$TAG', command: $PART, volumes: [./p:/p]}}",
    "main.yaml": """
include: [part/compose.yaml]
x-limits: &limits {mem_limit: 8g, shm_size: 2g}
services:
  llm:
    <<: *limits
    extends: {file: common/base.yaml, service: base}
    env_file: llm.env
    environment: [OVERRULED=yes, EMPTY, ABSENT, "Q=${QUOTED}", "R=${RAW}", Y=$YAML]
    command: --model first
  second:
    extends: llm
    volumes: !override [./only:/only]
    command: [--model, "${NONE:-${SET:+nested}}", "$$HOME"]
""",
    "later.yaml": """
services:
  llm:
    environment: {DROPPED: !reset null, ADDED: 22:22}
    volumes: [./new:/cache]
    mem_limit: !reset null
    command: >
      --model '{"a": 1}'
      --seed ${SET}
""",
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def by_docker(*names):
    call = [COMPOSE, "-p", "test", *(word for name in names for word in ("-f", name)), "config", "--format", "json"]
    ran = subprocess.run(call, env=CALLERS, capture_output=True, text=True)
    if ran.returncode:
        return "refused"
    return {
        name: (
            each["image"],
            tuple(each.get("command") or ()),
            {name: value for name, value in each.get("environment", {}).items() if value is not None},
            {volume["target"]: volume["source"] for volume in each.get("volumes", ())},
            int(each.get("shm_size", 2**26)),
            int(each.get("mem_limit", 0)) or None,
        )
        for name, each in json.loads(ran.stdout.replace("$$", "$"))["services"].items()
    }


def set_in(env):
    return {name: value for name, value in env.items() if value is not None}


def by_doctor(*names):
    try:
        found = {server.definition.name: server.workload for server in servers(*names, env=CALLERS)}
    except UsageError:
        return "refused"
    if any(each.unreadable for each in found.values()):
        return "refused"
    assert not any(isinstance(word, Unknown) for each in found.values() for word in each.command)
    return {
        name: (box.image, each.command, set_in(each.env), box.volumes, box.shm_bytes, box.memory_bytes)
        for name, each in found.items()
        if (box := each.container)
    }


def write_service(**fields):
    write({"compose.yaml": json.dumps({"services": {"llm": {"image": "vllm/vllm-openai", **fields}}})})


def texts(*pieces):
    return st.lists(st.sampled_from(pieces), min_size=1, max_size=6).map("".join)


def test_a_project_of_many_files():
    write(PROJECT)
    expected = by_docker("main.yaml", "later.yaml")
    assert set(expected) == {"llm", "second", "part"}
    assert by_doctor("main.yaml", "later.yaml") == expected


@pytest.mark.parametrize("earlier", [["A=1", "B=1"], {"A": "1", "B": "1"}])
def test_resetting_a_variable(earlier):
    write_service(environment=earlier)
    write({"later.yaml": "services: {llm: {environment: {A: !reset null}}}"})
    assert by_doctor("compose.yaml", "later.yaml") == by_docker("compose.yaml", "later.yaml") != "refused"


@pytest.mark.parametrize(
    "fields",
    [
        {"command": ["--port", 8000]},
        {"deploy": {"resources": {"reservations": {"devices": [{"driver": "nvidia", "count": 1}]}}}},
        {"gpus": [{"count": 1, "device_ids": ["0"]}]},
        {"shm_size": "lots"},
    ],
)
def test_what_is_refused_is_refused_by_compose(fields):
    write_service(**fields)
    assert by_doctor("compose.yaml") == by_docker("compose.yaml") == "refused"


@GENERATED
@given(
    texts(
        "a",
        " ",
        "$$",
        "$SET ",
        "${EMPTY}",
        "${EMPTY:-d}",
        "${EMPTY-d}",
        "${NO-${SET}}",
        "${SET:+p}",
        "${NO+p}",
        "${SET:?}",
        '${NO:-{"a":1}}',
        "$(x)",
    )
)
def test_interpolation(text):
    write_service(environment={"A": text})
    assert by_doctor("compose.yaml") == by_docker("compose.yaml")


@GENERATED
@given(
    texts("a", " ", "\n", "--b=1", "'c d'", '"e \\" f"', "''", "\\ ", "\\\n", " && ", ";", " 2>x", " # ", "'", "{x}")
)
def test_splitting_a_command(text):
    write_service(command=f"--model {text}")
    assert by_doctor("compose.yaml") == by_docker("compose.yaml")


@GENERATED
@given(
    texts(
        "A=1\n",
        "B = 'x # y' # z\n",
        'C="a\\nb ${SET}"\n',
        "export D=${A:-no}\n",
        "E=a #b\n",
        "F=a#b\n",
        "# G=1\n",
        "H=\n",
        "SET\n",
        'I="x"\r\n',
        "J= # c\n",
        "K L=1\n",
    )
)
def test_files_of_variables(text):
    write({"a.env": text})
    write_service(env_file="a.env")
    assert by_doctor("compose.yaml") == by_docker("compose.yaml")
