"""Generated scripts, each given to the reader and to real bash with a stub for `vllm`."""

import os
import random
import re
import subprocess
from typing import NamedTuple

import pytest

from doctor.errors import UsageError
from doctor.workloads.command.servers import read_command
from doctor.workloads.deploy_file import DeployFile, Reading
from doctor.workloads.scripts import reader as script_file
from doctor.workloads.unknown import Unknown

SEEDS = range(int(os.environ.get("SHELL_SCRIPTS", "150")))
STUB = """#!/bin/sh
line=$(printf '%s|' "$(pwd)" "${A-unset}" "${B-unset}" "$@")
echo "$line" >> "$SEEN"
"""
SETTINGS = [
    *(
        "M={n}",
        "M=$M{n}",
        "A={n}",
        "A={n} B=$A",
        "M={n} B=x{n}",
        "export A={n}",
        "export B=$M A=$B",
        "export B",
        "B+=z",
    ),
    *("unset A", "A=", "export B=", "export A={n} \\\n  B={n}", "set -a", "set +a", "eval 'M=e{n}'", "M=$(pwd)/{n}"),
    *("cd $ROOT/a", "cd $ROOT/b", "cd $ROOT && cd a", "cd -", "cd $ROOT/a > /dev/null", "pushd $ROOT/b > /dev/null"),
]
NOISE = [
    *("echo a | grep a | wc -l", "echo a | cat | cat | cat > /dev/null", "echo a 2>&1 | cat |\n  cat", "echo go > log"),
    *(
        "echo a | cat",
        "echo $(echo a | cat | cat)",
        "(M=sub; cd ..)",
        "M=piped | cat",
        "echo 'a\nb' \"c\nd\"",
        ": <<< x",
    ),
    *("M=later && echo x > log &\n:", "M={n} && echo a 2>&1 | cat", "echo a \\\n  b", "unused() {{ M=f; cd /; }}"),
]
HERE_DOCUMENTS = ["cat <<END > log\nvllm serve no\nEND\n:", "cat <<END > log && vllm serve h{n}\nx\nEND\n:"]
SERVERS = [
    *("vllm serve $M", 'vllm serve "$M" > log 2>&1', "A=p{n} vllm serve $M | cat", "vllm serve $M > log --port {n}"),
    *("vllm serve \\\n  $M \\\n  --port {n}", "vllm serve $M `# why` \\\n  --port {n}", "echo && vllm serve $M"),
    *("timeout 60 vllm serve $M", "vllm serve $M 2>&1 | cat | cat", "\\vllm serve $PWD/$M", "eval vllm serve '$M'"),
    *("A=q \\\n  B=r \\\n  vllm serve $M", "vllm serve ${{A:-none}} ${{B:+set}}"),
]
GROUPS = [
    "{{ {0}\n}}",
    "( {0}\n)",
    "f{n}() {{\n{0}\n}}\nf{n}",
    "g{n}() {{ local M=$1\n{0}\n}}; g{n} {n}",
    "for M in k{n}; do {0}\ndone",
]
BRANCHES = [
    *("if {c}; then {0}\nfi", "if {c}\nthen\n{0}\nelse\n{1}\nfi", "if ! {c}; then {0}\nelif {d}; then {1}\nfi"),
    *("{c} && {{ {0}\n}}", "{c} || {{ {0}\n}}", "{c} && M=and || M=or", "{c} && cd $ROOT/b", "{c} && export A=and"),
    *("case $C0 in\n1) {0}\n;;\n*) {1}\n;;\nesac", "case $C1 in 1) {0}\n;; esac", "for i in 1 2; do {0}\ndone"),
    *("while {c}; do {0}\nbreak; done", "for i in $(echo $C0 $C1); do {0}\ndone", "{c} || exit 0"),
    *("h{n}() {{ {c} && return\n{0}\n}}\nh{n}", "for i in 1 2; do {c} && continue\n{0}\ndone"),
]
SEPARATORS = ["\n", "\n", "\n", "; ", "\n\n", " # note\n", "\n# note\n", "\n\\\n", " \\\n\n", ";\n", "\n  "]


class Start(NamedTuple):
    folder: str
    a: str
    b: str
    words: tuple[str, ...]


def block(chance, compounds, depth=0):
    steps = [step(chance, compounds, depth) for _ in range(chance.randint(1, 3 if depth else 6))]
    return steps[0] + "".join(chance.choice(SEPARATORS) + each for each in steps[1:])


def step(chance, compounds, depth):
    kinds = [SETTINGS, NOISE, HERE_DOCUMENTS, SERVERS, compounds]
    (kind,) = chance.choices(kinds, [10, 8, 1, 1, 6 if depth < 2 else 0])
    inner = [block(chance, compounds, depth + 1) for _ in range(2 if kind is compounds else 0)]
    c, d = chance.sample(['[ -n "$C0" ]', 'test -n "$C1"'], 2)
    return chance.choice(kind).format(*inner, n=chance.randrange(10**6), c=c, d=d)


def script_for(seed, compounds):
    chance = random.Random(seed)
    return f"M=first; cd $ROOT\n{block(chance, compounds)}\n{chance.choice(SERVERS).format(n=0)}\n{chance.choice(NOISE[:5])}"


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    root = tmp_path_factory.mktemp("scripts")
    for name in ("a", "b"):
        (root / name).mkdir()
    (root / "vllm").write_text(STUB)
    (root / "vllm").chmod(0o755)
    return {"PATH": f"{root}:{os.environ['PATH']}", "ROOT": str(root), "SEEN": str(root / "seen")}


def started_by_bash(script, env):
    with open(env["SEEN"], "w+") as seen:
        done = subprocess.run(["bash", "-c", script], env=env, cwd=env["ROOT"], capture_output=True, text=True)
        assert not done.stderr, script
        rows = [row.split("|")[:-1] for row in seen]
    return {Start(*row[:3], tuple(row[3:])) for row in rows}


def started_by_reader(script, env):
    script = f"cd {env['ROOT']}\n{script}"
    servers = read_command(["bash", "-c", script], env, lambda words, image: tuple(words[:2]) == ("vllm", "serve"))
    return {
        Start(each.absolute(), *(each.environment(env).get(name, "unset") for name in "AB"), each.command[1:])
        for each in servers
    }


def agree(ours, real):
    return all(isinstance(one, Unknown) or one == other for one, other in zip(ours, real, strict=True))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_script_with_no_condition_starts_exactly_what_bash_starts(env, seed):
    script = script_for(seed, GROUPS)
    ours = started_by_reader(script, env)
    assert ours == started_by_bash(script, env), script


@pytest.mark.parametrize("seed", SEEDS)
def test_what_is_said_of_a_script_holds_whichever_way_its_conditions_go(env, seed):
    script = script_for(seed, GROUPS + BRANCHES)
    try:
        ours = started_by_reader(script, env)
    except UsageError as error:
        assert "in a branch" in str(error) or "depends on a condition" in str(error), script
        return
    for first, second in ("", ""), ("1", ""), ("", "1"), ("1", "1"):
        for real in started_by_bash(script, env | {"C0": first, "C1": second}):
            assert any(agree(each, real) for each in ours), script


@pytest.mark.parametrize("seed", SEEDS[:50])
def test_a_file_whose_conditions_are_known_starts_what_bash_starts(env, seed):
    script = script_for(seed, GROUPS + [each for each in BRANCHES if "exit" not in each])
    script = re.sub(r"\$M(?=\d)", "${M}", script)  # in a file, one that is not set is unknown
    file = DeployFile("-", f"cd {env['ROOT']}\n{script}".encode(), None)
    for first, second in ("", "1"), ("1", ""):
        given = env | {"C0": first, "C1": second}
        reading = Reading(env=given, is_server=lambda words, image: tuple(words[:2]) == ("vllm", "serve"))
        ours = [
            Start(each.absolute(), *(each.environment(given).get(name, "unset") for name in "AB"), each.command[1:])
            for each in (server.workload for server in script_file.read([file], reading))
        ]
        real = started_by_bash(script, given)
        assert all(any(agree(each, one) for each in ours) for one in real), script
        assert all(any(agree(each, one) for one in real) for each in ours), script
