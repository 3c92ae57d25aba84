"""Shell lines and wrappers, with real bash as the judge of what a line starts."""

import json
import os
import subprocess
import sys

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import doctor
from doctor.errors import UsageError
from doctor.facts.stack import Stack
from doctor.pipeline.request import make_request
from doctor.workloads.command.servers import read_command
from tests.support.deploys import cli, gpu, judge, machine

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
        "A=1\necho a | grep a | wc -l\nA=2\necho go > log\nserve $A",
        "echo a | grep a | wc -l # why\nserve m > log 2>&1",
        "serve one &\necho a | grep a | wc -l\nserve two > log",
        "echo hi\n\\\nserve m",
        "A=1 B=2\nserve $A",
        "export A=1 && echo 2>&1 | cat; serve",
        "export A; A=1; serve",
        "cat <<END > c.yaml && serve m\nx\nEND",
        "serve m \\\n",
        "serve m `# why` \\\n --a 1 `# and why` \\\n --b 2",
        "A=big; small() { A=small; }; serve $A",
        "A=big; small() { A=$1; }; small tiny; serve $A",
        "A=1; f() { local A=2; }; f; serve $A",
        "A=small; for A in big; do serve $A; done",
        "true && A=1 && serve $A",
        "A=1; if true; then A=2; serve $A; fi",
        "A=1; true || { A=2; exit; }; serve $A",
        'eval "A=1; serve \\$A"',
        "sh -c 'serve ${1:-small}' sh big",
        "serve $(id -u):$(id -g)",
        "command -v serve && serve m",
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
    [
        *("sudo -E", "sudo -Eu app --", "uv run --frozen", "uv run --python 3.12 --no-sync", "tini -g --"),
        *("time -p exec", "uv -q run", "uv --directory /app run", "timeout -k 5 1h", "nice -n 5", "nice -5"),
        *("stdbuf -oL", "taskset -c 0-7", "taskset ff", "numactl -N 0", "numactl --interleave=all", "setsid -f"),
    ],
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
        ("serve $(date)", "runs a command"),
        ("serve m --api-key\n zq81x7kk", "the value of --api-key as a command of its own"),
        ("A=1; if false; then A=2; fi; serve $A", "sets .A in a branch"),
        ('A=1; [ -n "$DEBUG" ] && A=2; serve $A', "sets .A in a branch"),
        ("case $OUTER in 1) A=1;; *) A=2;; esac; serve $A", "sets .A in a branch"),
        ("test -f x && A=1; serve ${A:+--flag}", "sets .A in a branch"),
        ("A=1; while test -f x; do A=2; done; serve $A", "sets .A in a branch"),
        ("A=1; for A in $(ls); do serve $A; done", "sets .A in a branch"),
        ("A=1; read -r A; serve $A", "reads .A from its input"),
        ("if test -f x; then serve a; else serve b; fi", "may start either"),
        ("serve a || serve b", "may start either"),
        ("test -f x && exec serve a; serve b", "may start either"),
        ("poetry run serve -m m", "read through `poetry run`"),
        ("mpirun -n 1 serve -m m", "read through `mpirun`"),
        ("serve a & bash <<END\nserve -m b\nEND", "read through `bash`"),
        ("serve a; tmux new -d 'serve -m b'", "read through `tmux`"),
        ("serve ${TWO@Q}", "does not expand"),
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


@pytest.mark.parametrize(
    ("line", "count"),
    [
        ("serve a & timeout 100 serve b", 2),
        ('serve a & eval "serve b"', 2),
        ("serve a & A=$(serve b)", 2),
        ("for i in 1 2; do serve a & done", 2),
        ("for i in $(seq 2); do setsid serve a; done", 2),
        ("for i in 1 2; do docker run -itd image; done", 2),
        ("f() { serve a; }; f & f", 2),
        ("while true; do serve a | tee log; sleep 5; done", 1),
        ("serve a || serve a", 1),
        ("serve --version; serve a", 1),
        ("echo serve -m b; pkill -f 'serve -m'; systemctl stop serve; serve a", 1),
        ("docker compose up -d redis; env -i true; serve a", 1),
    ],
)
def test_servers_are_counted_however_they_are_started(line, count):
    assert len(servers(line)) == count


def request(line):
    return make_request({}, ["sh", "-c", line])


@pytest.mark.parametrize(
    "line",
    [
        "cd {parent}; cd /; cd -; vllm serve ./{name}",
        "pushd {parent}; pushd /; popd; vllm serve {name}",
        "cd {parent} || exit 1; vllm serve $PWD/{name}",
        "test -d x && cd x; vllm serve {parent}/{name}",
        "export JOB=$(date +%s); test -f x && export NOTE=1; vllm serve {parent}/{name}",
        "cd {parent}; docker run -v ./{name}:/m vllm/vllm-openai --model /m",
        "cd {parent}; docker run --mount type=bind,src=./{name},dst=/m vllm/vllm-openai --model /m",
        "cd {parent}; docker run -v $PWD/{name}:/m vllm/vllm-openai --model /m",
        "cd {parent}; docker run -v $(pwd):/m -u $(id -u) --name $(date +%s) vllm/vllm-openai --model /m/{name}",
        "docker run -v {parent}:/m -w /m -e JOB=$(date) vllm/vllm-openai --model ./{name}",
        "docker run -v {parent}:/m --entrypoint sh vllm/vllm-openai -c 'cd /m && vllm serve {name}'",
        "docker run -v $(mktemp -d):/d redis; vllm serve {parent}/{name}",
    ],
)
def test_the_model_is_found_from_the_folder_that_the_server_has(tiny, line):
    assert os.path.normpath(request(line.format(parent=tiny.parent, name=tiny.name)).model_id) == str(tiny)


def test_a_containers_command_holds_without_the_cd_before_it():
    launch = request("cd /a; docker run -itv ./m:/m --entrypoint sh vllm/vllm-openai -c 'cd /m; vllm serve ./x'").launch
    assert " ".join(launch.prefix) == "docker run -itv /a/m:/m -w /m --entrypoint env vllm/vllm-openai vllm serve"


def test_a_cache_is_found_from_the_folder_that_the_server_has():
    assert request("cd /a; HF_HOME=. vllm serve o/m").launch.env == {"HF_HOME": "/a"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("test -d x && cd x; vllm serve ./m", "changes folder in a branch"),
        ("test -d x && cd /usr; vllm serve bin/env", "changes folder in a branch"),
        ("test -d x && cd x; HF_HOME=. vllm serve o/m", "changes folder in a branch"),
        ("cd $(mktemp -d); vllm serve o/m --config c.yaml", "runs a command"),
        ("test -f x && export CUDA_VISIBLE_DEVICES=1; vllm serve o/m", "needed for .CUDA_VISIBLE_DEVICES"),
        ("test -f x && . env/bin/activate; vllm serve o/m", "needed for .PATH"),
        ("export MAX_TOTAL_TOKENS=$(cat n); text-generation-launcher", "needed for .MAX_TOTAL_TOKENS"),
        ("docker run -e VLLM_USE_V1=$(cat n) vllm/vllm-openai --model o/m", "needed for .VLLM_USE_V1"),
        ("docker run --gpus $(cat n) vllm/vllm-openai --model o/m", "needed for --gpus"),
        ("docker run $(cat options) vllm/vllm-openai --model o/m", "runs a command"),
        ("docker run vllm/vllm-openai --model ./m", "image's working folder"),
    ],
)
def test_an_unknown_that_bears_on_the_verdict_is_refused(line, message):
    with pytest.raises(UsageError, match=message):
        request(line)


@pytest.mark.parametrize(
    "line",
    [
        "vllm serve {model} --api-key\n {secret}",
        "vllm serve {model} --api-key first\n {secret}",
        "vllm serve {model}\n --api-k={secret}",
        "export HF_TOKEN=\n {secret}\nvllm serve {model}",
        "export HF_TOKEN=$(echo {secret} | rev); vllm serve {model}",
        "export HF_TOKEN=${{A/x/{secret}}}; vllm serve {model}",
        "$(echo {secret}); vllm serve {model}",
        "vllm serve {model} --api-k {secret}",
        "vllm serve {model} --api_ke={secret} --hf-t {secret}2",
        "docker run --gpus all -v {model}:/m -e FOO={secret} -e FOO=x vllm/vllm-openai --model /m",
        "docker run --gpus all -v {model}:/m '-eFOO=a {secret}' --env=FOO=x vllm/vllm-openai --model /m",
        "docker run --gpus all -v {model}:/m rocm/vllm env FOO={secret} FOO=x vllm serve /m",
        "docker run --gpus all -v {model}:/m -e FOO={secret} rocm/vllm sh -c 'unset FOO; vllm serve /m'",
    ],
)
def test_no_secret_of_a_line_is_shown(llama_8b, line):
    try:
        shown = msgspec.json.encode(doctor.check(command=line.format(model=llama_8b, secret="zq81x7kk"), gpu="L4"))
    except UsageError as error:
        shown = str(error).encode()
    assert b"zq81x7kk" not in shown


@pytest.mark.parametrize(
    ("vendor", "options", "seen"),
    [
        ("amd", "--gpus all", 2),
        ("amd", "--runtime nvidia", 0),
        ("amd", "--device /dev/kfd", 0),
        ("amd", "--device /dev/dri", 0),
        ("amd", "--runtime amd", 0),
        ("amd", "--device /dev/kfd --device=/dev/dri:/dev/dri", 2),
        ("amd", "--device /dev/kfd --device /dev/dri/renderD128", 1),
        ("amd", "--device amd.com/gpu=all", 2),
        ("amd", "--device amd.com/gpu=1", 1),
        ("amd", "--runtime amd -e AMD_VISIBLE_DEVICES=all", 2),
        ("amd", "--runtime amd -e AMD_VISIBLE_DEVICES=0-1", 2),
        ("amd", "--privileged", 2),
        ("nvidia", "--device /dev/kfd --device /dev/dri", 0),
        ("nvidia", "--device amd.com/gpu=all", 0),
        ("nvidia", "--device nvidia.com/gpu=all", 2),
        ("nvidia", "--gpus all", 2),
    ],
)
def test_a_container_gets_only_the_gpus_of_the_vendor_that_its_options_name(tiny, vendor, options, seen):
    cards = [msgspec.structs.replace(gpu("H100", index), vendor=vendor) for index in range(2)]
    command = f"docker run {options} -v {tiny}:/m acme/vllm --model /m"
    result = judge(machine(*cards), None, Stack(), command=command)
    assert sum(each.ordinal is not None for each in result.facts.machine.gpus) == seen
    assert (result.root_cause == "gpu.visible") == (seen == 0)
