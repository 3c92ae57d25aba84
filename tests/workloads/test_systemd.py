"""systemd units and Quadlet files as --file reads them."""

import os
import re
import shlex
import shutil
import subprocess

import pytest

from doctor.errors import UsageError
from doctor.facts import GIB
from doctor.workloads.unknown import Unknown
from tests.support.declared import servers, write

SERVE = "ExecStart=/opt/bin/vllm serve"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(*lines, name="llm.service", env=None, files=None):
    write({name: "\n".join(["[Service]", *lines, ""]), **(files or {})})
    (server,) = servers(name, env=env)
    return server


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ("$TWO", ["a", "b c"]),
        ("${TWO}", ["a 'b c'"]),
        ("$NONE ${NONE} x${ONE}x", ["", "x1x"]),
        ("--x=$ONE $$ONE ${ONE:-2}", ["--x=$ONE", "$ONE", "${ONE:-2}"]),
        ("a \\\n# a comment\n  b", ["a", "b"]),
        ("a > log \\; 100%% %N", ["a", ">", "log", ";", "100%", "llm"]),
        ("a ; /bin/true", ["a"]),
    ],
)
def test_the_words_of_a_command(written, words):
    server = read("Environment=ONE=1 \"TWO=a 'b c'\"", f"{SERVE} {written}")
    assert list(server.workload.command[2:]) == words


@pytest.mark.parametrize(
    ("start", "last"),
    [
        ("-/bin/vllm serve ${M}", "m"),
        ("+@/bin/vllm name serve ${M}", "m"),
        (":/bin/vllm serve ${M}", "${M}"),
        ("/bin/sh -c 'exec /bin/vllm serve $M'", "m"),
    ],
)
def test_prefixes_and_shells(start, last):
    assert read("Environment=M=m", f"ExecStart={start}").workload.command == ("/bin/vllm", "serve", last)


def test_a_unit_inherits_nothing_from_the_caller():
    server = read(f"{SERVE} m $MORE", env={"MORE": "-tp 2", "CUDA_VISIBLE_DEVICES": "0"})
    assert (server.workload.command[2:], server.workload.env) == (("m",), {"CUDA_VISIBLE_DEVICES": None})
    assert not server.inherits_variables


def test_a_file_of_variables_wins_and_gives_its_lines(tmp_path):
    text = '# c\nTP = 2\nexport LOST=1\nA=\'x $y\' \nB="a\\"\nb"\nC=a \\\nb # c\nGONE=1\n'
    lines = (
        f"EnvironmentFile={tmp_path}/env",
        "Environment=TP=1",
        "UnsetEnvironment=GONE",
        f"{SERVE} m \\\n -tp ${{TP}}",
    )
    server = read(*lines, files={"env": text})
    assert server.workload.env == {"TP": "2", "A": "x $y", "B": 'a"\nb', "C": "a b # c"}
    assert str(server.definition.flags["-tp"]) == f"{tmp_path}/env:2"


def test_a_missing_file_of_variables_is_named():
    assert "/nowhere/llm.env is not here" in read("EnvironmentFile=/nowhere/llm.env", f"{SERVE} m").workload.unreadable
    optional = read("EnvironmentFile=-/nowhere/llm.env", f"{SERVE} m $MORE").workload
    assert optional.unreadable is None and "/nowhere/llm.env may set" in optional.command[-1].problem


def test_files_in_a_checkout_stand_in_for_those_that_are_installed():
    files = {"units/llm.env": "M=m\n", "scripts/run.sh": '#!/bin/sh\nexec vllm serve "$M" -tp 2\n'}
    lines = ("EnvironmentFile=/nowhere/llm.env", "ExecStart=/nowhere/scripts/run.sh")
    server = read(*lines, name="units/llm.service", files=files)
    assert server.workload.command == ("vllm", "serve", "m", "-tp", "2")
    assert str(server.definition.flags["-tp"]) == "scripts/run.sh:2"
    assert "/nowhere/llm.env is not here, so units/llm.env was read in its place." in server.definition.not_checked


def test_drop_ins_apply_in_the_order_of_their_names():
    files = {
        "llm-a.service.d/20.conf": f"[Service]\nExecStart=\n{SERVE} later\nMemoryMax=2G\n",
        "llm-.service.d/10.conf": "[Service]\nEnvironment=\nEnvironment=B=2\nMemoryMax=1G\n",
    }
    server = read("Environment=A=1", f"{SERVE} first", name="llm-a.service", files=files)
    assert (server.workload.command[2:], server.workload.env) == (("later",), {"B": "2"})
    assert server.workload.allocation.memory_bytes == 2 * GIB
    assert str(server.definition.edits["memory"].source) == "llm-a.service.d/20.conf:4"


def test_specifiers():
    assert read(f"{SERVE} %I", name="llm@org-m.service").workload.command[-1] == "org/m"
    assert isinstance(read(f"{SERVE} %i", name="llm@.service").workload.command[-1], Unknown)
    home = {"HOME": "/home/me"}
    assert read("WorkingDirectory=%h/x", f"{SERVE} m", env=home).workload.folder == "/home/me/x"
    assert read("User=me", "WorkingDirectory=%h/x", f"{SERVE} m", env=home).workload.folder == "/root/x"


def test_a_container_gets_only_what_docker_run_passes_on():
    run = "ExecStart=/usr/bin/docker run --name %n -e A \\\n --gpus 1 vllm/vllm-openai:v0.11.0 --model m"
    server = read("Environment=A=1 B=2", "MemoryMax=1G", run)
    assert (server.workload.env, server.workload.container.gpus, server.workload.allocation) == ({"A": "1"}, "1", None)
    assert server.definition.edits["gpus"].source.line == 5


def test_a_quadlet_file(tmp_path):
    lines = ["Image=docker.io/vllm/vllm-openai:v0.11.0", "AddDevice=nvidia.com/gpu=0", "Volume=./m:/m:ro", "ShmSize=2g"]
    write({"llm.container": "\n".join(["[Container]", *lines, 'Environment="A=b c"', "Exec=--model /m \\\n -tp 2"])})
    (server,) = servers(".")
    container = server.workload.container
    assert (server.workload.command, server.workload.env) == (("--model", "/m", "-tp", "2"), {"A": "b c"})
    assert (container.gpus, container.shm_bytes, container.volumes) == ("device=0", 2 * GIB, {"/m": f"{tmp_path}/m"})


@pytest.mark.parametrize(
    ("start", "said"),
    [
        (f"{SERVE} m \\ \n  -tp 2", "ignores the line at vllm.service:3"),
        ("ExecStart=bin/vllm serve m", "refuses the program at vllm.service:2"),
        ("ExecStart=/nowhere/start.sh", "cannot read here"),
        ("ExecStart=/nowhere/vllm-serve", "cannot read here"),
        ("ExecStart=/usr/bin/toolbox run vllm serve m", "does not read through"),
    ],
)
def test_a_server_that_cannot_be_read_is_no_silence(start, said):
    assert said in read(start, name="vllm.service").workload.unreadable


def test_a_unit_that_serves_nothing_is_passed_over():
    write({"vllm-proxy.service": "[Service]\nEnvironmentFile=/nowhere\nExecStart=/usr/bin/python3 proxy.py\n"})
    assert servers(".") == []


def test_an_open_quote_is_refused_with_its_line():
    with pytest.raises(UsageError, match=r"llm\.service:2: a quote is never closed"):
        read(f"{SERVE} 'm")


def test_units_start_together_only_if_one_wants_the_other():
    write(
        {
            f"{name}.service": f"[Unit]\nWants={wants}\n[Service]\n{SERVE} m"
            for name, wants in (("a", "b.service"), ("b", ""), ("c", ""))
        }
    )
    a, b, c = (set(server.machines) for server in servers("."))
    assert a & b and not c & (a | b)


@pytest.mark.parametrize(("encoding", "end"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_a_unit_as_editors_save_it(encoding, end):
    write({"unit.txt": f"[Service]{end}{SERVE} m \\{end} -tp 2{end}".encode(encoding)})
    assert servers("unit.txt")[0].workload.command[2:] == ("m", "-tp", "2")


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_itself_reads_the_same(tmp_path):
    words = """"a b" x"y z"w '{"k": 1}' {"k":1} \\\n ; a comment\n a\\sb \\x41 "q\\"q" %p %j %i %I %n %t"""
    lines = ("User=nobody", "Environment=A=\"b c\" 'D=e f' G=%h bad", "MemoryMax=1.5G", f"{SERVE} {words}")
    workload = read(*lines, name="my-llm@a-b.service").workload
    call = ["systemd-analyze", "verify", "--man=no", str(tmp_path / "my-llm@a-b.service")]
    dump = subprocess.run(call, env=os.environ | {"SYSTEMD_LOG_LEVEL": "debug"}, capture_output=True, text=True).stdout
    assert list(workload.command) == shlex.split(re.search(r"Command Line: (.*)", dump)[1])
    assert workload.env == dict(re.findall(r"\tEnvironment: (\w+)=(.*)", dump))
    assert workload.allocation.memory_bytes == int(re.search(r"MemoryMax: (\d+)", dump)[1])
