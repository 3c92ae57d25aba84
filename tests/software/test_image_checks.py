"""What `check --image` makes of an image's files, its config and the launch command."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import doctor
from doctor.software.installed.interpreter import ask_interpreter
from doctor.software.installed.python_layout import read_interpreter
from doctor.target import Target
from tests.support.compiled import library
from tests.support.deploys import judged
from tests.support.images import SITE, image, layer, link, readable_python

VLLM = readable_python("vllm-0.11.0")
SERVE = ["vllm", "serve"]


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))

    def run(*layers, command=(), config=None, **settings):
        reference = image(tmp_path / "image", *layers, **(config or {}))
        return doctor.check(image=reference, command=command, **{"gpu": "H100", "depth": "static"} | settings)

    return run


@pytest.mark.parametrize("base", [sys.executable, "/usr/bin/python3"])
@pytest.mark.parametrize("kind", ["itself", "venv", "venv with the system's packages"])
def test_the_path_that_is_worked_out_is_the_one_that_python_has(tmp_path, base, kind):
    if not os.path.exists(base):
        pytest.skip("there is no system Python")
    python = base
    if kind != "itself":
        shared = ["--system-site-packages"] * ("system" in kind)
        subprocess.run([base, "-m", "venv", "--without-pip", *shared, tmp_path / "env"], check=True)
        python, site = str(tmp_path / "env/bin/python"), next(tmp_path.glob("env/lib/*/site-packages"))
        (site / "more.pth").write_text(f"# a comment\n{tmp_path}/src\n{tmp_path}/absent\nimport os\n")
        (site / "left").mkdir()
    for file in ("src/linked/__init__.py", "first/single.py", "src/single/__init__.py"):
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).touch()
    target = Target.here().with_variables({"PYTHONPATH": str(tmp_path / "first")})
    modules = ("linked", "single", "left", "pytest", "absent")
    asked, read = ask_interpreter(python, modules, target), read_interpreter(python, modules, target)
    assert [each for each in read.path if os.path.isdir(each)] == [each for each in asked.path if os.path.isdir(each)]
    assert (read.modules, read.has_headers) == (asked.modules, asked.has_headers)
    assert asked.version.startswith(read.version)
    assert set(asked.extension_suffixes) <= set(read.extension_suffixes)


def test_an_editable_install_is_found(check):
    finder = {f"{SITE}/__editable___vllm_finder.py": "MAPPING: dict[str, str] = {'vllm': '/src/vllm'}\n"}
    report = check(readable_python(), layer(finder, {"src/vllm/__init__.py": ""}), engine="vllm")
    assert report.facts.stack.modules["vllm"] == "/src/vllm"


@pytest.mark.parametrize("contents", [layer({"readme": ""}), readable_python()])
def test_an_image_without_the_engine_is_never_a_go(check, tiny, contents):
    report = check(contents, command=f"vllm serve {tiny}")
    assert report.verdict == "incomplete"
    assert "vllm was not found in" in judged(report).text("engine.packages")
    assert report.facts.stack.python != sys.executable


@pytest.mark.parametrize(
    ("more", "config", "links"),
    [
        ({}, {}, False),
        ({}, {"Env": ["LD_LIBRARY_PATH=/opt/lib"]}, True),
        ({"etc/ld.so.conf": "include ld.so.conf.d/*.conf", "etc/ld.so.conf.d/a.conf": "/opt/lib # ours"}, {}, True),
    ],
)
def test_libraries_are_found_by_the_images_paths_and_not_the_hosts(check, tmp_path, monkeypatch, more, config, links):
    needed = library(tmp_path / "host/libneeded.so")
    extension = library(tmp_path / "_C.abi3.so", "int f(void) { return 1; }", str(needed))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(needed.parent))
    files = {f"{SITE}/vllm/_C.abi3.so": extension, "real/libneeded.so": needed, **more}
    report = check(VLLM, layer(files, link("opt/lib", "/real")), config=config, engine="vllm")
    found = next(each for each in report.facts.stack.libraries if each.name == "vllm/_C.abi3.so")
    assert links == all("libneeded.so" not in problem.names for problem in found.link_problems)


@pytest.mark.parametrize(("gpu", "cause"), [("H100", "cpu.instructions"), ("GH200", None)])
def test_an_image_for_another_architecture_fails(check, gpu, cause):
    report = check(VLLM, config={"arch": "arm64"}, engine="vllm", gpu=gpu)
    assert (report.root_cause == "cpu.instructions") == bool(cause)
    assert report.facts.stack.image.is_read != bool(cause)


@pytest.mark.parametrize(
    ("gpu", "driver", "demand", "has_compat", "status"),
    [
        ("H100", "580", "cuda>=13.0", False, "pass"),
        ("H100", "580", "cuda>=13.1", False, "fail"),
        ("H100", "570", "", False, "fail"),
        ("H100", "570", "cuda>=13.0 brand=nvidia,driver>=570,driver<571", True, "warn"),
        ("H100", "550", "cuda>=13.0 brand=nvidia,driver>=570,driver<571", True, "fail"),
        ("RTX-4090", "570", "", True, "fail"),
    ],
)
def test_its_demand_on_the_driver_and_its_forward_compatibility(check, gpu, driver, demand, has_compat, status):
    files = {f"{SITE}/torch/version.py": "__version__ = '2.9.0+cu130'\ncuda = '13.0'\n"}
    files |= {"usr/local/cuda-13.0/compat/libcuda.so.580.65.06": ""} if has_compat else {}
    layers = readable_python("vllm-0.11.0", "torch-2.9.0"), layer(files, link("usr/local/cuda", "/usr/local/cuda-13.0"))
    report = check(*layers, config={"Env": [f"NVIDIA_REQUIRE_CUDA={demand}"]}, engine="vllm", gpu=gpu, driver=driver)
    assert judged(report).statuses("gpu.driver") == {status}


@pytest.mark.parametrize(
    ("config", "command"),
    [
        ({"Entrypoint": SERVE}, ["/models/m", "--max-model-len", "64"]),
        ({"Entrypoint": SERVE, "Cmd": ["/models/m", "--max-model-len", "64"]}, []),
        ({"Cmd": ["sh", "-c", "exec vllm serve $M --max-model-len 64"], "Env": ["M=/models/m"]}, []),
        ({"Entrypoint": ["/nvidia_entrypoint.sh"], "Cmd": [*SERVE, "/models/m", "--max-model-len", "64"]}, []),
        ({"Entrypoint": [*SERVE, "--max-model-len", "64"]}, "docker run --gpus all acme/own /models/m"),
        ({"Entrypoint": SERVE, "WorkingDir": "/models"}, "docker run --gpus all acme/own ./m --max-model-len 64"),
        ({"Entrypoint": ["other"], "WorkingDir": "/models"}, "vllm serve m --max-model-len 64"),
    ],
)
def test_the_config_completes_the_command_and_the_model_may_be_inside(check, tiny, config, command):
    report = check(VLLM, layer({"models/m": tiny}), config=config, command=command)
    assert (report.plan.engine, report.plan.engine_version, report.plan.max_total_tokens) == ("vllm", "0.11.0", 64)
    assert judged(report).statuses("model.files") == {"pass"}


@pytest.mark.parametrize(("mount", "status"), [("{}:/m", "pass"), ("weights:/m", "skip"), ("{}:/elsewhere", "fail")])
def test_a_containers_model_must_be_mounted_or_inside(check, tiny, mount, status):
    report = check(VLLM, command=f"docker run --gpus all -v {mount.format(tiny)} vllm/vllm-openai:v0.6.0 --model /m")
    assert judged(report).statuses("model.access") == {status}
    assert report.plan.engine_version == "0.11.0"


def test_weights_in_the_images_hub_cache_need_no_hub(check, tiny, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    repo = "root/.cache/huggingface/hub/models--acme--baked"
    report = check(
        VLLM, layer({f"{repo}/snapshots/abc": tiny, f"{repo}/refs/main": "abc"}), command="vllm serve acme/baked"
    )
    assert judged(report).statuses("model.files") == {"pass"}


def test_a_native_engine_is_read_and_not_run(check, tmp_path):
    source = f'#include <stdio.h>\nint main(void) {{ return !fopen("{tmp_path}/ran", "w"); }}'
    subprocess.run(["gcc", "-xc", "-", "-o", tmp_path / "server"], input=source, text=True, check=True)
    contents = layer({"app/llama-server": tmp_path / "server"})
    report = check(contents, config={"Entrypoint": ["/app/llama-server"]})
    assert report.facts.stack.engines["llama.cpp"].program == "/app/llama-server"
    assert "libc.so.6" in judged(report).text("binary.links")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("depth", "is_open"), [(None, False), ("dry-run", True)])
def test_with_no_container_engine_only_a_named_dry_run_is_missed(check, tiny, monkeypatch, tmp_path, depth, is_open):
    monkeypatch.setenv("PATH", str(tmp_path))
    report = check(
        VLLM, command=["vllm", "serve", str(tiny)], depth=depth, ignore=["engine.packages", "triton.toolchain"]
    )
    assert report.depth_reached == "static"
    assert (report.verdict == "incomplete") == is_open
    assert "Neither podman nor" in judged(report).text("warmup.run")


def test_a_report_replays_without_the_image(check, tiny, tmp_path):
    report = check(VLLM, command=f"vllm serve {tiny}")
    (tmp_path / "report.json").write_text(report.to_json())
    for folder in ("image", "caches"):
        shutil.rmtree(tmp_path / folder)
    assert doctor.check(replay=tmp_path / "report.json").findings == report.findings


def test_the_fix_for_an_unseen_image_is_to_name_it(tiny):
    report = doctor.check(gpu="L4", command=f"docker run --gpus all -v {tiny}:/m acme/own vllm serve /m")
    assert "--image acme/own" in judged(report).text("engine.packages")


def test_an_image_that_was_read_wins_over_a_record(check, tiny):
    report = check(VLLM, command=f"docker run --gpus all -v {tiny}:/m vllm/vllm-openai:v0.35.0 --model /m")
    assert (report.plan.record, report.plan.engine_version) == (None, "0.11.0")
    lacking = check(readable_python(), command=f"vllm serve {tiny}", engine_version="0.11.0")
    assert (lacking.plan.record, lacking.verdict) == (None, "incomplete")


def test_it_stands_for_the_image_of_a_files_container(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    reference = image(tmp_path / "image", VLLM, layer({"m": tiny}), Entrypoint=SERVE)
    service = {"image": reference, "command": "/m --max-model-len 64", "gpus": "all"}
    (tmp_path / "compose.yaml").write_text(json.dumps({"services": {"llm": service, "cache": {"image": "redis"}}}))
    (report,) = doctor.check(file=tmp_path / "compose.yaml", image=reference, gpu="H100", depth="static").reports
    assert (report.plan.engine_version, report.plan.max_total_tokens) == ("0.11.0", 64)
    assert judged(report).statuses("model.files") == {"pass"}


@pytest.mark.parametrize(("option", "is_refused"), [("", True), ("--entrypoint env", False)])
def test_a_command_that_repeats_the_entrypoint_is_refused(check, tiny, option, is_refused):
    command = f"docker run --gpus all {option} acme/own vllm serve /m"
    report = check(VLLM, layer({"m": tiny}), config={"Entrypoint": SERVE}, command=command)
    assert ("fail" in judged(report).statuses("engine.flags")) == is_refused


def test_a_key_in_the_images_own_command_is_not_shown(check, tiny):
    report = check(VLLM, layer({"m": tiny}), config={"Entrypoint": [*SERVE, "/m", "--api-key", "open-sesame-123"]})
    assert report.request.model_id == "/m"
    assert "open-sesame-123" not in report.to_json()
