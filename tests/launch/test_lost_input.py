"""Nothing that a call says is dropped: an empty model, a repeated machine, or a server inside a script."""

import shlex

import pytest

import doctor
from doctor.errors import UsageError
from doctor.pipeline.request import make_request
from tests.support.deploys import cli


def request(line, **settings):
    return make_request(settings, ["sh", "-c", line])


@pytest.mark.parametrize(
    ("line", "empty"),
    [
        ("vllm serve ''", "the argument in its place"),
        ('M=; vllm serve "$M" -tp 2', "the argument in its place"),
        ("vllm serve --seed 1 ' '", "the argument in its place"),
        ("vllm serve '' --model a/b", "the argument in its place"),
        ("vllm serve --model=", "--model"),
        ("docker run vllm/vllm-openai --model ''", "--model"),
        ("python -m sglang.launch_server --model-path ''", "--model-path"),
        ("text-generation-launcher --model-id ''", "--model-id"),
        ("MODEL_ID=$NOT_SET text-generation-launcher", "MODEL_ID"),
        ("llama-server -m ''", "-m"),
        ("llama-server -hf ''", "-hf"),
        ("transformers serve --force-model ''", "--force-model"),
    ],
)
def test_an_empty_model_is_a_wrong_call(line, empty):
    with pytest.raises(UsageError, match=f"names no model: {empty} is empty.*not set"):
        request(line)


@pytest.mark.parametrize("value", ["", "''"])
def test_so_is_one_in_the_commands_yaml(tmp_path, value):
    (tmp_path / "c.yaml").write_text(f"model: {value}")
    with pytest.raises(UsageError, match="--model is empty"):
        request(f"vllm serve --config {tmp_path}/c.yaml")


@pytest.mark.parametrize(
    "line",
    ["llama-server -m '' -hf a/b", "MODEL_ID= text-generation-launcher --model-id a/b", "vllm serve a/b --revision ''"],
)
def test_an_empty_value_beside_a_model_is_no_error(line):
    assert request(line).model_id == "a/b"


@pytest.mark.parametrize("arguments", [("--image", "a", "--image=b"), ("--cluster", "a:1", "--cluster", "b:1")])
def test_a_second_image_or_cluster_is_refused(arguments):
    done = cli("check", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert f"{arguments[0]} is given 2 times" in done.stderr


def test_the_same_machine_twice_is_one_and_python_refuses_a_list_of_anything_else():
    assert doctor.check(engine="vllm", gpu=["L4", "L4"]).kind == "check"
    with pytest.raises(UsageError, match="--dtype takes one value"):
        doctor.check(dtype=["float16", "bfloat16"])


@pytest.fixture
def scripts(tmp_path, monkeypatch):
    files = {
        "two.sh": "#!/bin/sh\nM=${1:-a/big}\nexec vllm serve $M --port 8001\n",
        "start": "#!/usr/bin/env bash\n./two.sh &\n",
        "odd.sh": "echo 'never closed\nvllm serve a/big\n",
        "setup.sh": "# then run vllm serve a/big\necho vllm serve a/big\npkill -f 'vllm serve'\nvllm serve --help\n",
        "odd-setup.sh": "# then run vllm serve a/big\necho 'never closed\n",
        "again.sh": "sleep 1; ./again.sh\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        *((line, "two.sh, which starts a server") for line in ("./two.sh", "bash -eu two.sh", ". ./two.sh", "./start")),
        ("nohup sh -o errexit two.sh > log", "two.sh, which starts"),
        ("srun -N1 ./two.sh", "two.sh, which starts"),
        ("PATH=$PWD start", "two.sh, which starts"),
        ("docker run -v $PWD:/s --entrypoint bash ubuntu /s/two.sh", "/s/two.sh, which starts"),
        ("bash odd.sh", "odd.sh, which starts"),
        ("echo vllm serve a/big | bash", "fed to `bash`"),
        ("printf '%s\\n' 'cd /' 'vllm serve a/big' | sudo sh -s", "fed to `sh`"),
        ("cat two.sh | tr -d '\\r' | bash", "fed to `bash`"),
        ("cat <<END | bash\nvllm serve a/big\nEND", "fed to `bash`"),
        ("bash < two.sh", "fed to `bash`"),
        ("echo 'vllm serve a/big' | at now", "fed to `at`"),
        ("cat > new.sh <<END\nvllm serve a/big\nEND\nbash new.sh", "new.sh, which starts"),
        ("echo 'vllm serve a/big' > new.sh; sh new.sh", "new.sh, which starts"),
        ("trap 'vllm serve a/big' EXIT", "starts 2 servers"),
        ("trap -- later HUP; later() { vllm serve a/big; }", "starts 2 servers"),
        ("trap ./two.sh EXIT", "two.sh, which starts"),
    ],
)
def test_a_second_server_is_noticed_wherever_it_is_started(scripts, other, message):
    with pytest.raises(UsageError, match=message):
        request(f"{other}\nvllm serve a/small")


@pytest.mark.parametrize(
    "other",
    [
        *("./setup.sh", ". ./setup.sh", "bash odd-setup.sh", "./again.sh", "./absent.sh", "cat setup.sh | sh"),
        *("cat two.sh", "chmod +x two.sh", "cat two.sh | wc -l", "echo vllm serve a/big | tee log; bash setup.sh"),
        *("shellcheck two.sh", "bash -n two.sh", "trap 'pkill -f \"vllm serve\"' EXIT", 'trap "kill $!" INT'),
        *("trap - EXIT", "trap '' HUP", "trap"),
    ],
)
def test_a_script_that_starts_no_server_is_passed_over(scripts, other):
    assert request(f"{other}\nvllm serve a/small").model_id == "a/small"


@pytest.mark.parametrize(
    "line",
    [
        "enroot start vllm.sqsh --model a/b",
        "srun --gres=gpu:1 python serve.py",
        "torchrun --nproc-per-node 2 x.py",
        "launcher --model a/b",
        "launcher run job",
        "vllm a/b",
        "./setup.sh --port 1",
        "/bin/true --port 1",
    ],
)
def test_a_program_is_never_taken_for_the_model(scripts, line):
    with pytest.raises(UsageError, match="is neither a command that starts vllm"):
        make_request({"engine": "vllm"}, shlex.split(line))


@pytest.mark.parametrize("model", ["gpt2", "org/conda", "/not/here", "/not/here.gguf", "test"])
def test_a_model_may_still_lead_the_arguments(tmp_path, monkeypatch, model):
    (tmp_path / "test").mkdir()
    monkeypatch.chdir(tmp_path)
    assert make_request({"engine": "vllm"}, [model, "--port", "1"]).model_id == model
