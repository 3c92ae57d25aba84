"""Ollama's commands, deploy files and logs."""

import os
from pathlib import Path

import pytest

import doctor
from doctor.diagnosis.log import read_log
from doctor.errors import UsageError
from doctor.facts import GIB
from doctor.facts.request import Container
from doctor.launch.entrypoint import ImageStart
from doctor.pipeline.image_start import read_in_image
from doctor.pipeline.rebuilding import rebuilt
from doctor.pipeline.request import make_request
from doctor.workloads.workload import Workload
from tests.engines.ollama.helpers import build, rules
from tests.support.deploys import judge, machine
from tests.support.ollama import add_model


@pytest.mark.parametrize(
    ("command", "rule"),
    [
        ("ollama serve --port 1", "flag-exists"),
        ("ollama serve big", "command-parses"),
        ("ollama run big --num-ctx 1", "flag-exists"),
        ("ollama run", "name-is-given"),
        ("docker run --gpus all ollama/ollama ollama serve", "entrypoint-takes-arguments"),
        ("docker run --gpus all ollama/ollama run big", "server-is-started"),
        ("env OLLAMA_NUM_PARALLEL=2 ollama run big", "variable-reaches-server"),
    ],
)
def test_a_wrong_command_is_named(command, rule):
    judged = judge(machine("A10G"), None, build(), command=command)
    assert rule in rules(judged) | rules(judged, "fail")


def test_a_shell_lines_server_gets_its_clients_model():
    request = make_request({}, ["OLLAMA_NUM_PARALLEL=2 ollama serve & ollama pull big && ollama run big"])
    assert (request.model_id, request.batch_size, request.launch.arguments) == ("big", 2, ("serve",))
    with pytest.raises(UsageError, match="2 models"):
        make_request({}, ["ollama serve & ollama pull a; ollama pull b"])


@pytest.mark.parametrize(("words", "is_refused"), [((), False), (("serve",), False), (("ollama", "serve"), True)])
def test_its_images_entrypoint_takes_a_subcommand(words, is_refused):
    container = Container(runtime="docker", image="mine", keeps_entrypoint=True)
    image = ImageStart("mine", ("/bin/ollama",), ("serve",))
    fields = read_in_image(Workload(command=words, container=container), image, None, None, lambda _: None)
    assert (fields["engine"], bool(fields["launch"].refused)) == ("ollama", is_refused)


POD = """
apiVersion: v1
kind: Pod
metadata: {{name: {name}}}
spec:
  containers:
  - {{name: a, image: "ollama/ollama", resources: {{limits: {{nvidia.com/gpu: 1}}}}, {rest}}}
"""
FILES = {
    "Modelfile": ("FROM ./big.gguf\nPARAMETER num_ctx 1024", [("Modelfile", 1024)]),
    "compose.yaml": (
        """
services:
  ollama: {image: ollama/ollama, gpus: all, volumes: ["./.ollama:/root/.ollama"], environment: [OLLAMA_CONTEXT_LENGTH=2048]}
  pull: {image: ollama/ollama, entrypoint: [sh, -c, "ollama pull big; ollama pull far"]}
  ui: {image: "ghcr.io/open-webui/open-webui:ollama"}
""",
        [("big", 2048), ("far", 2048)],
    ),
    "pods.yaml": (
        "---".join(
            POD.format(
                name=name, rest=f"command: [sh, -c, 'OLLAMA_CONTEXT_LENGTH={tokens} ollama serve & ollama pull {name}']"
            )
            for name, tokens in (("far", 512), ("farther", 1024))
        ),
        [("far", 512), ("farther", 1024)],
    ),
    "ollama.service": (
        "[Service]\nEnvironment=OLLAMA_CONTEXT_LENGTH=512\nExecStart=/bin/sh -c 'ollama serve & ollama run big'",
        [("big", 512)],
    ),
    "copy.sh": (
        "#!/bin/sh\nOLLAMA_CONTEXT_LENGTH=512 ollama serve &\nollama pull big\nollama cp big Mine\nollama run mine",
        [("big", 512)],
    ),
    "start.sh": ("#!/bin/sh\nollama serve &\nollama create mine -f mine.txt\nollama run mine", [("mine.txt", 768)]),
}


@pytest.mark.parametrize("name", FILES)
def test_each_form_of_file_gives_a_server_for_each_model(name, tmp_path, registry):
    text, expected = FILES[name]
    for model in ("far", "farther"):
        add_model(registry.store, f"library/{model}:latest", tmp_path / "big.gguf")
    Path("mine.txt").write_text("FROM big\nPARAMETER num_ctx 768")
    Path(name).write_text(text)
    reports = doctor.check(file=name, gpu="L4", depth="static").reports
    assert [(os.path.basename(each.request.model_id), each.plan.max_total_tokens) for each in reports] == expected
    assert all(each.plan.tightest.weights_bytes > 7 * GIB and each.verdict != "fail" for each in reports)


def test_a_modelfile_that_a_script_may_write_is_left_open():
    Path("a.sh").write_text("#!/bin/sh\nollama serve &\necho FROM big > Modelfile\nollama create mine")
    assert doctor.check(file="a.sh", gpu="L4").verdict == "incomplete"
    assert doctor.check(command=["ollama create mine"], gpu="L4").verdict == "fail"


def test_a_pod_takes_the_callers_own_file_as_its_model(tmp_path):
    Path("pod.yaml").write_text(POD.format(name="a", rest="args: [serve]"))
    assert doctor.check(tmp_path / "big.gguf", file="pod.yaml", gpu="L4").reports[0].plan.tightest


def test_a_file_can_name_neither_any_registry_nor_any_file(tmp_path, registry, monkeypatch):
    (tmp_path / "checkout").mkdir()
    (tmp_path / "private").write_text("FROM big")
    monkeypatch.chdir(tmp_path / "checkout")
    Path("Modelfile").write_text(f"FROM {registry.address}/a/b")
    assert doctor.check(file=".", gpu="L4").verdict == "incomplete" and not registry.sent
    Path("a.sh").write_text(f"#!/bin/sh\nollama create a -f {tmp_path}/private")
    assert "outside the checkout" in doctor.check(file="a.sh", gpu="L4").reports[0].findings[0].summary


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("Error: pull model manifest: file does not exist", "model.access"),
        ("Error: 500 Internal Server Error: model requires more system memory (9.1 GiB) than is available (4.0 GiB)", "memory.ram"),
        ("Error: could not connect to ollama server, run 'ollama serve' to start it", "warmup.run"),
        ("Error: listen tcp 127.0.0.1:11434: bind: address already in use", "engine.flags"),
        ("llama_model_load: error loading model: error loading model architecture: unknown model architecture: 'phi4'", "model.architecture"),
    ],
)  # fmt: skip
def test_its_logs_are_explained(line, cause):
    Path("log").write_text(f"$ ollama run llama3.2:3b\n{line}\n")
    with open("log", newline="") as file:
        reading = read_log(file)
    assert reading.failure.cause == cause
    assert rebuilt(reading.deploy, {}).as_check == "llmdoctor check --engine ollama --model-id llama3.2:3b"
