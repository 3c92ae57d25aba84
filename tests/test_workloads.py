"""Shell lines and wrappers, with real bash as the judge of what a line starts."""

import json
import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from doctor.errors import UsageError
from doctor.workloads.command import read_command
from tests.support.deploys import cli

ENV = {"PATH": os.environ["PATH"], "HOME": "/home/someone", "TWO": "a  b", "EMPTY": "", "OUTER": "1"}
SPY = "import json, os, sys; print(json.dumps([sys.argv[1:], {n: os.environ.get(n) for n in ('A', 'B', 'OUTER')}]), file=open(os.environ['SEEN'], 'a'))"
FRAGMENTS = [
    *("x", "-t", "--k=v", "8K", "é", "a\\ b", "\\$A", "\\\\", "a\\\nb", "''", "'a \"b\" $A'", '""', '"a\\"b\\n $ c"'),
    *(
        "$TWO",
        '"$TWO"',
        "${TWO}",
        '"p ${TWO} q"',
        '"two\nlines"',
        "${EMPTY}",
        '"$EMPTY"',
        "${NONE:-a b}",
        '${NONE:-"a b"}',
    ),
    *("${EMPTY-d}", "${EMPTY:-$OUTER/z}", "${TWO:+set}", "${NONE:+set}", "$'a\\tb'", """'{"a": [1, 2]}'"""),
]


def servers(line):
    return read_command(["bash", "-c", line], ENV, lambda command, image: command[:1] == ("serve",) or bool(image))


@pytest.fixture(scope="module")
def assert_as_bash(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bash")
    (folder / "serve").write_text(f"#!{sys.executable} -IS\n{SPY}\n")
    (folder / "serve").chmod(0o755)

    def compare(line):
        (folder / "seen").write_text("")
        env = ENV | {"PATH": f"{folder}:{ENV['PATH']}", "SEEN": str(folder / "seen")}
        subprocess.run(["bash", "-c", f"{line}\nwait"], env=env, cwd=folder, check=True, capture_output=True)
        real = [json.loads(row) for row in (folder / "seen").read_text().splitlines()]
        ours = [
            [list(each.command[1:]), {name: each.environment(ENV).get(name) for name in ("A", "B", "OUTER")}]
            for each in servers(line)
        ]
        assert sorted(ours, key=str) == sorted(real, key=str)

    return compare


@pytest.mark.parametrize(
    "line",
    [
        "serve one & serve two --port 8001",
        "A=1; B=2; export B; OUTER=3; serve $A",
        "set -a; A=1; set +a; B=2; serve",
        "export A=1 B=$OUTER; unset OUTER; serve",
        "A=x; A+=y; B=$A serve $A",
        "A=1 B=$A serve",
        "(export A=1); export B=2 | cat; serve",
        "true && serve m > log --port 1 2>&1 | cat",
        "true && serve m 2> log --port 1",
        "if true; then serve m; fi",
        "{ export A=1; }; serve ~/m ~ a~ # comment",
        "serve m \\\n  --a 1 \\\n  --b 2",
        "echo $(date) `date` $NONE; serve",
        "env -u OUTER A=$NONE nohup serve m",
        "sh -c 'A=1 serve \"$OUTER\"' & serve",
        "cat <<END\nserve not\nEND\nserve",
    ],
)
def test_a_line_starts_what_bash_starts(assert_as_bash, line):
    assert_as_bash(line)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=3).map("".join), max_size=4))
def test_words_are_the_ones_that_bash_makes(assert_as_bash, words):
    assert_as_bash(" ".join(["serve", *(word.replace("$TWO", "${TWO}") for word in words)]))


def test_a_script_saved_on_windows_reads_the_same():
    assert servers("export A=1\r\nserve m \\\r\n --a 1\r\n") == servers("export A=1\nserve m \\\n --a 1\n")


@pytest.mark.parametrize(
    "wrapper",
    ["sudo -E", "sudo -Eu app --", "uv run --frozen", "uv run --python 3.12 --no-sync", "tini -g --", "time -p exec"],
)
def test_a_wrapper_is_taken_off_with_its_options(wrapper):
    assert [each.command for each in servers(f"{wrapper} serve m -u 1")] == [("serve", "m", "-u", "1")]


def test_uv_run_names_its_environment_and_what_it_adds_unseen():
    (server,) = servers("uv run --project /app --with ray serve")
    assert (server.activate, server.skipped) == ("/app/.venv/bin/activate", ("uv run --with ray",))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve m\n --port 1", "--port as a command of its own"),
        ("serve m \\ \n --port 1", "--port as a command of its own"),
        ("serve m \\\n # why\n --port 1", "--port as a command of its own"),
        ("export A=$(date); serve", "runs a command"),
        ("serve ${TWO%b}", "does not expand"),
        ("$PROGRAM m", "PROGRAM, which is not set"),
        ("env -i serve", "env -i"),
        ("docker compose run vllm --model m", "Compose service"),
        ("docker-compose -f a.yaml up", "Compose service"),
    ],
)
def test_what_cannot_be_known_is_refused_by_name(line, message):
    with pytest.raises(UsageError, match=message):
        servers(line)


@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)])
def test_a_second_server_never_goes_unmentioned(tiny, llama_70b, order):
    line = " & ".join([f"vllm serve {tiny}", f"vllm serve {llama_70b} --port 8001"][order])
    done = cli("check", "--gpu", "L4", "--", "sh", "-c", line)
    assert done.returncode == 2
    assert "starts 2 servers" in done.stderr
