"""Children inside a small image, through real podman, and through Docker's client with podman's service behind it."""

import dataclasses
import os
import pickle
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

from doctor.progress import Progress
from doctor.runners.containers import CannotRun, container_runner_for
from doctor.runners.server.started import start_and_question
from doctor.target import Target
from tests.support import images, standin_server
from tests.support.deploys import engine_stack, facts_of, machine

pytestmark = pytest.mark.skipif(images.lacks("podman", "runc"), reason="needs podman")
PYTHON = "/usr/local/bin/python3"
HOLDER = """
import pickle, subprocess, sys
with pickle.load(sys.stdin.buffer).command([sys.argv[1], "-c", "import time; print(flush=True); time.sleep(600)"]) as run:
    subprocess.run(run)
"""


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small-image")
    server = f"#!{PYTHON}\n{Path(standin_server.__file__).read_text()}"
    layers = images.python_layer(), images.layer({"usr/local/bin/vllm": server})
    described, inside = images.opened(images.image(folder / "layout", *layers, compression=""), folder)
    with images.podman_variables(folder) as variables:
        target = dataclasses.replace(Target.here().with_variables(variables), image=inside)
        run = ["podman", "run", "--rm", "--rootfs", f"{inside.root}:O", PYTHON, "--version"]
        if subprocess.run(run, env=target.env, capture_output=True).returncode:
            pytest.skip("podman cannot start a container here")
        yield described, target
    shutil.rmtree(folder)


@pytest.fixture
def facts(opened, tiny):
    software = replace(engine_stack("vllm", "0.11.0"), python=PYTHON, image=opened[0])
    return facts_of(machine("H100"), None, software, command=f"vllm serve {tiny}")


@pytest.fixture(params=["podman", "docker"])
def target(request, opened, tmp_path):
    _, target = opened
    if request.param == "podman":
        yield target
        return
    if images.lacks("docker"):
        pytest.skip("needs Docker's client")
    (tmp_path / "bin").mkdir()
    for program in ("docker", "tar", "rm"):
        (tmp_path / "bin" / program).symlink_to(shutil.which(program))
    address = f"unix://{tmp_path}/s"
    with subprocess.Popen(["podman", "system", "service", "--time", "0", address], env=target.env) as service:
        eventually(lambda: (tmp_path / "s").exists())
        yield target.with_variables({"PATH": str(tmp_path / "bin"), "DOCKER_HOST": address})
        service.terminate()
    subprocess.run(["podman", "rmi", f"llmdoctor-image:{target.image.root.name}"], env=target.env, capture_output=True)


def eventually(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_a_probe_runs_in_the_images_interpreter(facts, target):
    with container_runner_for(facts, target).probe(
        PYTHON, {"job": "interpreter", "modules": ["json", "pytest"]}
    ) as child:
        answer = next(child.events(60))
    assert answer["modules"] == {"json": f"/usr/local/lib/{images.PYTHON}/json"}
    eventually(lambda: not images.containers(target.env | {"PATH": os.environ["PATH"]}))


def test_it_reads_the_model_and_changes_neither_that_nor_the_cache(facts, target, tiny):
    script = f'read first < {tiny}/config.json; echo "$first$SECRET"; echo > {tiny}/new; echo > /new'
    inside = container_runner_for(facts, target).given(env={"SECRET": "open sesame"})
    with inside.command(["/bin/sh", "-c", script]) as command:
        said = subprocess.run(command, env=target.env, capture_output=True, text=True).stdout
    assert said.strip() == f"{(tiny / 'config.json').read_text()}open sesame"
    assert "sesame" not in " ".join(command)
    assert not (tiny / "new").exists()
    assert not (target.image.root / "new").exists()


def test_a_server_is_questioned_and_removed(facts, opened):
    _, target = opened
    warmup = start_and_question(facts, target, 60, Progress(), container_runner_for(facts, target))
    assert warmup.failure is None
    assert "Paris" in repr(warmup.samples)
    eventually(lambda: not images.containers(target.env))


def test_a_container_ends_when_the_doctor_is_killed(facts, opened):
    _, target = opened
    with subprocess.Popen(
        [sys.executable, "-c", HOLDER, PYTHON], env=target.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdin.write(pickle.dumps(container_runner_for(facts, target)))
        holder.stdin.close()
        holder.stdout.readline()
        assert images.containers(target.env)
        holder.kill()
    eventually(lambda: not images.containers(target.env))


def test_a_runtime_that_cannot_start_it_is_not_the_deploys_fault(facts, opened, tmp_path):
    (tmp_path / "broken.conf").write_text('[engine]\nruntime = "absent"\n')
    (tmp_path / "podman").symlink_to(shutil.which("podman"))
    broken = opened[1].with_variables({"CONTAINERS_CONF": str(tmp_path / "broken.conf"), "PATH": str(tmp_path)})
    with pytest.raises(CannotRun, match="podman cannot run the image"):
        container_runner_for(facts, broken)
