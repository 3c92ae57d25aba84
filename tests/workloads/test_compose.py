"""Compose files as --file reads them."""

import json
import os
import subprocess

import pytest

from doctor.errors import UsageError
from doctor.facts.base import GIB, MIB
from doctor.workloads.unknown import Unknown
from tests.support.declared import servers, write
from tests.support.deploys import LLMDOCTOR

HEAD = "services:\n  llm:\n    image: vllm/vllm-openai:v0.11.0\n"
RESERVED = "deploy: {resources: {reservations: {devices: [%s]}}}"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def service(*lines):
    return HEAD + "".join(f"    {line}\n" for line in lines)


def read(*lines, env=None, files=None):
    write({"compose.yaml": service(*lines), **(files or {})})
    (server,) = servers("compose.yaml", env=env)
    return server


def commands(*names):
    return {server.definition.name: " ".join(server.workload.command) for server in servers(*names)}


@pytest.mark.parametrize(
    ("line", "gpus"),
    [
        ("restart: always", None),
        ("gpus: all", "all"),
        ("gpus: [{driver: nvidia, count: 2}]", "2"),
        (RESERVED % "{driver: nvidia, count: 1, capabilities: [gpu]}", "1"),
        (RESERVED % "{capabilities: [gpu]}", "all"),
        (RESERVED % "{capabilities: [tpu]}", None),
        (RESERVED % "{device_ids: ['0', '3'], capabilities: [gpu]}", "device=0,3"),
        (RESERVED % "{driver: cdi, device_ids: [nvidia.com/gpu=1], capabilities: [gpu]}", "device=1"),
        ("runtime: nvidia", "all"),
        ("runtime: nvidia\n    environment: {NVIDIA_VISIBLE_DEVICES: 2}", "device=2"),
        ("devices: [nvidia.com/gpu=all]", "all"),
        ("devices: ['/dev/kfd:/dev/kfd', {source: /dev/dri, target: /dev/dri}]", "all"),
    ],
)
def test_each_way_to_ask_for_gpus(line, gpus):
    assert read(line).workload.container.gpus == gpus


@pytest.mark.parametrize(
    ("line", "size"),
    [
        ("restart: always", 64 * MIB),
        ("shm_size: 2gb", 2 * GIB),
        ("ipc: host", None),
        ("ipc: service:other", None),
        ("tmpfs: /dev/shm:rw,size=3g", 3 * GIB),
        ("tmpfs: /run:size=3g", 64 * MIB),
        ("volumes: [{type: tmpfs, target: /dev/shm, tmpfs: {size: 1073741824}}]", GIB),
        ("volumes: ['/dev/shm:/dev/shm']", None),
    ],
)
def test_each_way_to_size_shared_memory(line, size):
    assert read(line).workload.container.shm_bytes == size


def test_mounts_start_from_the_file(tmp_path):
    lines = ("volumes: ['./m:/models:ro', 'cache:/cache', 'bound:/bound']", "configs: [{source: c, target: /c.yaml}]")
    rest = "volumes: {cache: , bound: {driver_opts: {device: /data}}}\nconfigs: {c: {file: c.yaml}}\n"
    write({"app/compose.yaml": service(*lines) + rest})
    volumes = servers("app")[0].workload.container.volumes
    assert volumes == {
        "/models": f"{tmp_path}/app/m",
        "/cache": "cache",
        "/bound": "/data",
        "/c.yaml": f"{tmp_path}/app/c.yaml",
    }


@pytest.mark.parametrize(
    "command", ["--model m --api-key ${KEY}", "x\n    entrypoint: sh -c 'vllm serve m --api-key $KEY'"]
)
def test_an_unset_variable_makes_only_its_own_word_unknown(command):
    *known, last = read(f"command: {command}").workload.command
    assert not any(isinstance(word, Unknown) for word in known)
    assert last == "${KEY}" and last.problem.startswith("uses $KEY, which is not set and has no default (compose.yaml:")


@pytest.mark.parametrize("line", ["shm_size: ${X}", RESERVED % "{count: '${X}', capabilities: [gpu]}", "scale: ${X}"])
def test_an_unknown_limit_leaves_the_server_unjudged(line):
    assert read(line).workload.unreadable.startswith("It uses $X")
    assert read(line, env={"X": "1"}).workload.unreadable is None


def test_an_unknown_volume_matters_only_to_paths_in_it():
    workload = read("command: --model /models/a --chat-template /t", "volumes: ['${DIR}:/models']").workload
    assert [isinstance(word, Unknown) for word in workload.command] == [False, True, False, False]
    assert (workload.unreadable, workload.container.volumes) == (None, {})


def test_a_missing_env_file_may_set_anything_unless_it_is_optional():
    assert "env_file gone.env cannot be read" in read("env_file: gone.env").workload.unreadable
    optional = read("env_file: [{path: gone.env, required: false}]")
    assert optional.workload.unreadable is None and "gone.env" in optional.definition.not_checked[0]


def test_flags_and_variables_are_placed_where_their_values_are():
    lines = ("command: >", "  --model m", "  -tp ${SHARDS} $MORE", "environment:", "  A: 1", "  B: ${SHARDS}")
    definition = read(*lines, files={".env": "# two\nSHARDS=2\nMORE=--enforce-eager\n"}).definition
    places = {flag: str(source) for flag, source in definition.flags.items()}
    assert places == {"--model": "compose.yaml:5", "-tp": ".env:2", "--enforce-eager": ".env:3"}
    assert [str(each.source) for each in definition.variables.values()] == ["compose.yaml:8", ".env:2"]


def test_fixes_name_the_field_to_change():
    assert "deploy.resources.reservations.devices" in read("ipc: host").definition.edits["gpus"].how
    edits = read("mem_limit: 1g", "gpus:", "  - driver: nvidia", "    count: 1").definition.edits
    assert (edits["gpus"].source.line, edits["gpus"].how) == (7, "Set `count: {count}` under `gpus`.")
    assert (edits["memory"].source.line, edits["memory"].how) == (4, "Set `mem_limit: {gib}g`.")


@pytest.mark.parametrize(
    "names", [["."], ["compose.yaml"], ["compose.override.yaml"], ["compose.override.yaml", "compose.yaml"]]
)
def test_the_override_file_applies_however_the_project_is_named(names):
    write({"compose.yaml": service("command: a"), "compose.override.yaml": "services: {llm: {command: b}}"})
    assert commands(*names) == {"llm": "b"}


def test_whole_files_merge_when_named_and_are_alternatives_in_a_folder():
    write({"a.yaml": service("command: a"), "b.yaml": service("command: b"), "sub/c.yaml": service("command: c")})
    assert [each.workload.command for each in servers("a.yaml", "b.yaml", "sub/c.yaml")] == [("b",), ("c",)]
    found = servers(".")
    assert [each.workload.command for each in found] == [("a",), ("b",), ("c",)]
    assert len({each.machines for each in found}) == 3


def test_a_partial_file_in_a_folder_is_a_variant():
    write({"compose.yaml": service("command: a"), "compose.gpu.yaml": "services: {llm: {gpus: all}}"})
    gpus = {each.definition.name: each.workload.container.gpus for each in servers(".")}
    assert gpus == {"llm": None, "llm with compose.gpu.yaml": "all"}


def test_a_file_that_is_only_extended_starts_nothing():
    write(
        {
            "base.yaml": service("command: a"),
            "compose.yaml": "services: {b: {extends: {file: base.yaml, service: llm}}}",
        }
    )
    assert commands(".") == {"b": "a"}


def test_profiles_and_replicas_say_what_starts_together():
    others = "".join(f"  {name}: {{image: vllm/vllm-openai, profiles: [{name}]}}\n" for name in "ab")
    write({"compose.yaml": service("deploy: {replicas: 2}") + others})

    def together(env):
        labels = {each.definition.name: set(each.machines) for each in servers("compose.yaml", env=env)}
        return {(one, other) for one in labels for other in labels if one < other and labels[one] & labels[other]}

    always = {("llm-1", "llm-2"), ("a", "llm-1"), ("a", "llm-2"), ("b", "llm-1"), ("b", "llm-2")}
    assert together({}) == always
    assert together({"COMPOSE_PROFILES": "a,b"}) == always | {("a", "b")}


@pytest.mark.parametrize(
    ("dockerfile", "image", "command"),
    [
        ("ARG TAG=v0.9.0\nFROM vllm/vllm-openai:${TAG}\nRUN pip install -U vllm", "vllm/vllm-openai", ("m",)),
        ('FROM python AS a\nENTRYPOINT ["vllm", \\\n "serve"]\nFROM a', "llm", ("vllm", "serve", "m")),
    ],
)
def test_a_build_is_read_from_its_dockerfile(dockerfile, image, command):
    write({"compose.yaml": "services: {llm: {build: ., command: m}}", "Dockerfile": dockerfile})
    workload = servers("compose.yaml")[0].workload
    assert (workload.container.image, workload.command) == (image, command)


def test_a_mounted_script_is_followed_and_never_run(tmp_path):
    script = f'#!/bin/bash\ntouch {tmp_path}/ran\nexec vllm serve "$MODEL" \\\n  -tp 2 "$1" "$2"\n'
    lines = ("entrypoint: /s.sh", "command: --seed 1", "environment: [MODEL=m]", "volumes: [./s.sh:/s.sh]", "gpus: all")
    server = read(*lines, files={"s.sh": script})
    assert server.workload.command == ("vllm", "serve", "m", "-tp", "2", "--seed", "1")
    assert (server.workload.container.gpus, server.definition.flags["-tp"].line) == ("all", 4)
    assert not (tmp_path / "ran").exists()


def test_a_config_that_is_written_in_the_file():
    config = "configs: {s: {content: 'vllm serve ${M}'}}\n"
    write({"compose.yaml": service("entrypoint: sh /s", "configs: [s]", "gpus: all") + config})
    assert servers("compose.yaml", env={"M": "m"})[0].workload.command == ("vllm", "serve", "m")
    write({"compose.yaml": service("command: --config /s", "configs: [s]") + config})
    assert servers("compose.yaml", env={"M": "m"})[0].workload.files == {"/s": "vllm serve m"}
    assert servers("compose.yaml")[0].workload.command[-1].problem.startswith("uses $M")


def test_nvidias_entrypoint_is_a_wrapper():
    server = read("entrypoint: [/opt/nvidia/nvidia_entrypoint.sh]", "command: vllm serve m")
    assert server.workload.command == ("vllm", "serve", "m")


@pytest.mark.parametrize("lines", [["entrypoint: /start.sh"], ["entrypoint: python3 app.py", "gpus: all"]])
def test_an_engines_image_with_an_unseen_program_is_no_silence(lines):
    assert "cannot read here" in read(*lines).workload.unreadable


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ("image: $X, gpus: all", 1),
        ("image: $X, command: --model m", 1),
        ("image: $X", 0),
        ("image: 'asr:$X', gpus: all", 0),
    ],
)
def test_an_unknown_image_that_may_be_a_server_is_no_silence(fields, count):
    write({"compose.yaml": f"services: {{a: {{{fields}}}}}"})
    assert [each.workload.unreadable[:10] for each in servers("compose.yaml")] == ["It uses $X"] * count


def test_services_that_serve_nothing_are_passed_over():
    write({"compose.yaml": service("entrypoint: hf download m") + "  cache: {image: redis, env_file: gone.env}\n"})
    assert servers("compose.yaml") == []


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("command: {a: b}", "`command` must be a list"),
        ("command: [--port, 8000]", "Put this value in quotes"),
        ("command: a 'b", "never closed"),
        ("command: ${A", "never closed"),
        ("command: ${A/b/c}", "no such form"),
        ("shm_size: lots", "`shm_size` is not a size"),
        ("deploy: 3", "`deploy` must be a mapping"),
        ("gpus: [{count: many}]", "must be a number of GPUs"),
        ("image: again", "already set on line 3"),
        ("extends: llm", "circle"),
        ("extends: {file: gone.yaml, service: a}", "gone.yaml, which cannot be read"),
        ("scale: 100000", "must be a number from 0"),
    ],
)
def test_a_wrong_field_is_refused_with_its_line(line, said):
    with pytest.raises(UsageError, match=f"compose.yaml:4: .*{said}"):
        read(line)


@pytest.mark.parametrize(
    "files",
    [
        {"compose.yaml": "include: [compose.yaml]\n" + HEAD},
        {".env": "A=aaaaaaaaaa\n" + "A=$A$A\n" * 40},
        {".env": "A=aaaaaaaaaa\n" + "A=$A$A\n" * 13 + "B=b$A\n" * 1000},
    ],
)
def test_files_without_end_are_refused(files):
    with pytest.raises(UsageError, match=r"circle|limit"):
        read(files=files)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(encoding):
    files = {"x.yml": service("command: >", "  --model ${M}", "  -tp 2"), ".env": 'M="m"\n'}
    write({name: text.replace("\n", "\r\n").encode(encoding) for name, text in files.items()})
    (server,) = servers("x.yml")
    assert (server.workload.command, server.definition.flags["-tp"].line) == (("--model", "m", "-tp", "2"), 6)


@pytest.mark.parametrize("text", ["services:\n  - docker:dind\nimage: a\n", "services:\n  web:\n    port: 80\n"])
def test_other_yaml_with_services_is_not_compose(text):
    write({"values.yaml": text})
    assert servers(".") == []


def test_a_secret_is_never_printed():
    text = service("command: --model ./none --served-model-name ${WORD}", "gpus: all")
    write({"compose.yaml": text + "secrets: {s: {environment: WORD}}\n", ".env": "WORD=plain-old-words\n"})
    call = [LLMDOCTOR, "check", "-f", "compose.yaml", "--gpu", "H100", "--json"]
    ran = subprocess.run(call, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert "--served-model-name" in json.dumps(json.loads(ran.stdout)["reports"][0]["request"])
    assert "plain-old-words" not in ran.stdout + ran.stderr
