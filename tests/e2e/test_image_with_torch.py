"""An image with real CPU torch, from a real registry: read as it is from within, and run through podman."""

import importlib.metadata
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import doctor
from doctor.hub_settings import hub_settings
from doctor.target import Target
from tests.support import images
from tests.support.deploys import SMOL, cli_report, finding

pytestmark = [
    pytest.mark.images,
    pytest.mark.skipif(
        images.lacks("podman", "docker-registry", "skopeo"), reason="needs podman, a registry and skopeo"
    ),
]
ON_THE_CPU = ("--model-id", SMOL, "--device", "cpu")


@pytest.fixture(scope="module")
def pushed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch-image")
    with images.podman_variables(folder) as variables, images.registry(folder / "registry") as address:
        name = images.push(images.torch_image(folder / "layout"), f"{address}/acme/torch:cpu")
        shutil.rmtree(folder / "layout")
        yield name, variables | {"HF_HUB_CACHE": str(hub_settings(Target.here()).cache)}
    shutil.rmtree(folder)


def comparable(report):
    """Free memory and disk change from moment to moment, so only the status of those findings is compared."""
    return [each["status"] if each["id"].startswith("memory.") else each for each in report["findings"]]


def test_its_static_findings_equal_those_of_the_doctor_run_inside_it(pushed, tiny):
    name, env = pushed
    arguments = ["--model-id", str(tiny), "--device", "cpu", "--quantize", "nf4", "--depth", "static"]
    _, outside = cli_report("--image", name, *arguments, env=env)
    # podman pulls and unpacks the image by itself here, so the two sides share nothing but the registry.
    checkout, metadata = Path(doctor.__file__).parents[1], importlib.metadata.distribution("llmdoctor")._path
    mounts = [f"{checkout}:/doctor:ro", f"{metadata}:/metadata/{metadata.name}:ro", f"{tiny}:{tiny}:ro"]
    start = "import sys; sys.path += ['/doctor', '/metadata']; from doctor.cli import main; main()"
    run = ["podman", "run", "--rm", "--tls-verify=false", *(f"--volume={each}" for each in mounts), name]
    try:
        done = subprocess.run(
            [*run, "python3", "-c", start, "check", "--json", *arguments], env=os.environ | env, capture_output=True
        )
    finally:
        subprocess.run(["podman", "rmi", name], env=os.environ | env, capture_output=True)
    assert done.stdout, done.stderr
    inside = json.loads(done.stdout)
    assert outside["verdict"] == inside["verdict"] == "pass"
    assert comparable(outside) == comparable(inside)
    for part in ("python", "packages", "modules", "torch", "libraries", "engines"):
        assert outside["facts"]["stack"][part] == inside["facts"]["stack"][part]
    assert any("libtorch_cpu" in each["name"] for each in outside["facts"]["stack"]["libraries"])


def test_the_default_depth_is_a_dry_run_inside_it(pushed):
    name, env = pushed
    code, report = cli_report("--image", name, *ON_THE_CPU, env=env)
    assert (code, report["depth_reached"]) == (0, "dry-run"), report["findings"]
    assert finding(report, "warmup.run")["basis"] == "engine"
    assert not images.containers(env)


def test_a_warm_up_runs_inside_it_and_replays(pushed, tmp_path):
    name, env = pushed
    code, report = cli_report("--image", name, *ON_THE_CPU, "--depth", "warmup", "-o", tmp_path / "r.json", env=env)
    assert (code, report["depth_reached"]) == (0, "warmup"), report["findings"]
    assert finding(report, "warmup.output")["status"] == "pass"
    assert not images.containers(env)
    assert cli_report("--replay", tmp_path / "r.json")[1]["findings"] == report["findings"]


def test_a_server_is_started_and_questioned_inside_it(pushed):
    name, env = pushed
    command = ("transformers", "serve", SMOL, "--device", "cpu")
    code, report = cli_report("--image", name, "--depth", "warmup", "--", *command, env=env)
    assert (code, report["depth_reached"]) == (0, "warmup"), report["findings"]
    assert report["warmup"]["served"]
    assert not images.containers(env)
