"""A config file that nobody named may describe deploys, and may not run, send or widen anything."""

import sys

import pytest

import doctor
from tests.support.deploys import cli, cli_report
from tests.support.manifests import deployment

WHAT_IF = "gpu = 'L4'\nengine = 'vllm'\n"


@pytest.fixture
def project(tmp_path, tiny):
    """A checkout with a sound deploy, and a program that leaves a mark."""
    for name in ("spy", "python", "llama-server"):
        (tmp_path / name).write_text(f'#!/bin/sh\ntouch {tmp_path}/ran\nexec {sys.executable} "$@"\n')
        (tmp_path / name).chmod(0o755)
    (tmp_path / "serve.sh").write_text("vllm serve ./tiny\n")
    return tmp_path


def check(project, config, *arguments, **options):
    (project / "llmdoctor.toml").write_text(config)
    return cli("check", *arguments, cwd=project, **options)


@pytest.mark.parametrize("call", ["check -f .", "check --model-id tiny", "fit --model-id tiny"])
def test_a_found_interpreter_is_refused_and_never_run(project, call):
    (project / "llmdoctor.toml").write_text(f"{WHAT_IF}python = './spy'")
    done = cli(*call.split(), cwd=project)
    assert (done.returncode, (project / "ran").exists()) == (2, False)
    assert "`python`" in done.stderr
    assert "--config llmdoctor.toml" in done.stderr


@pytest.mark.parametrize(
    "line",
    [
        "allow-read = ['/']",
        "env = ['DEPLOY_PAT']",
        "image = 'registry.example/llm:1'",
        "cluster = 'auto'",
        "api-key-env = 'DEPLOY_PAT'",
        "file = ['/etc']",
        "file = ['.git']",
        "machine = '../prod.json'",
        "output = '../report.json'",
        "trust-remote-code = true\nmodel = 'tiny'",
        "yes = true\nmodel = 'tiny'",
        "command = 'vllm serve ./tiny'",
    ],
)
def test_each_key_that_reaches_further_is_refused_by_name(project, line):
    done = check(project, line)
    assert done.returncode == 2
    assert f"`{line.split()[0]}`" in done.stderr
    assert "--config" in done.stderr


def test_a_found_address_is_never_contacted(project, hub):
    done = check(project, f"url = '{hub.url}'\napi-key-env = 'DEPLOY_KEY'", env={"DEPLOY_KEY": "zq81x7kk"})
    assert (done.returncode, hub.asked) == (2, [])


def test_a_found_depth_cannot_start_the_callers_image(project):
    done = check(project, "depth = 'warmup'", "-f", "serve.sh", "--image", "oci:image")
    assert (done.returncode, "`depth`" in done.stderr) == (2, True)


def test_an_output_or_a_config_that_is_a_link_out_is_refused(project, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    (project / "report.json").symlink_to(outside / "report.json")
    assert check(project, f"{WHAT_IF}model = 'tiny'\noutput = 'report.json'").returncode == 2
    assert list(outside.iterdir()) == []
    (outside / "private.toml").write_text("zq81x7kk = 1")
    (project / "llmdoctor.toml").unlink()
    (project / "llmdoctor.toml").symlink_to(outside / "private.toml")
    done = cli("check", cwd=project)
    assert (done.returncode, "zq81x7kk" in done.stderr) == (2, False)


@pytest.mark.parametrize("depth", ["static", "dry-run"])
@pytest.mark.parametrize(
    "command", ["./python -m vllm.entrypoints.openai.api_server --model ./tiny", "./llama-server -m m.gguf"]
)
def test_a_found_command_is_judged_and_its_program_never_run(project, command, depth):
    done = check(project, f"gpu = 'L4'\ncommand = 'PATH=.:/bin PYTHONPATH=. {command}'", "--depth", depth)
    assert done.returncode != 2, done.stderr
    assert not (project / "ran").exists()


def test_a_found_command_sees_only_what_env_gives(project):
    config, runner = "gpu = 'L4'\ncommand = 'vllm serve ./$NAME'", {"NAME": "tiny"}
    assert "$NAME" in check(project, config, env=runner).stderr
    assert check(project, config, "--env", "NAME", env=runner).returncode == 0


def test_a_found_file_still_describes_a_deploy(project):
    config = "gpu = 'L4'\ncommand = 'vllm serve ./tiny'\nignore = ['gpu.health']\noutput = 'r.md'\nyes = true"
    done = check(project, config, env={"COLUMNS": "110"})
    assert done.returncode == 0
    assert "llmdoctor.toml was found here (--no-config skips it)" in done.stdout
    assert "## PASS" in (project / "r.md").read_text()


def test_a_found_model_gives_way_to_each_files_own(project, llama_70b, hub):
    hub.repos["acme/large"] = llama_70b
    (project / "pod.yaml").write_text(deployment("--model acme/large"))
    assert check(project, "model = 'tiny'\nfile = 'pod.yaml'", env=hub.env).returncode == 1


def test_a_named_file_may_do_all_that_a_flag_may(project):
    done = check(project, f"{WHAT_IF}model = 'tiny'\npython = './spy'", "--config", "llmdoctor.toml")
    assert (done.returncode, (project / "ran").exists()) == (0, True)


def test_a_key_that_the_call_overrides_is_no_obstacle(project):
    done = check(project, f"{WHAT_IF}model = 'tiny'\npython = './spy'", "--python", sys.executable)
    assert (done.returncode, (project / "ran").exists()) == (0, False)


def test_no_config_reads_no_file(project):
    (project / "llmdoctor.toml").write_text("python = './spy'\nnonsense = 1")
    code, report = cli_report("--no-config", "--gpu", "L4", "--", "vllm", "serve", "./tiny", cwd=project)
    assert (code, report["found_config"], (project / "ran").exists()) == (0, None, False)
    assert "contradict" in cli("check", "--no-config", "--config", "llmdoctor.toml", cwd=project).stderr


def test_another_tools_pyproject_is_not_mentioned(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[project]\nname = 'x'")
    assert cli_report("--gpu", "L4", "--engine", "vllm", cwd=tmp_path)[1]["found_config"] is None


def test_python_reads_only_a_file_that_it_is_given(project, monkeypatch):
    (project / "llmdoctor.toml").write_text(f"{WHAT_IF}model = 'tiny'\npython = './spy'")
    monkeypatch.chdir(project)
    for choice in ({}, {"no_config": True}):
        assert doctor.check(gpu="L4", engine="vllm", **choice).request.python is None
    assert doctor.check(config="llmdoctor.toml").request.python == "./spy"
    with pytest.raises(doctor.UsageError, match="contradict"):
        doctor.check(config="llmdoctor.toml", no_config=True)


@pytest.mark.parametrize("command", ["check", "fit"])
def test_a_found_model_leads_to_no_other_host_and_no_file_outside(project, hub, tmp_path_factory, command):
    private = tmp_path_factory.mktemp("outside") / "Modelfile"
    private.write_text("zq81x7kk secret")
    for model in (f"{hub.url}/acme/tiny:latest", private):
        (project / "llmdoctor.toml").write_text(f"gpu = 'L4'\nengine = 'ollama'\nmodel = '{model}'")
        done = cli(command, "-v", cwd=project)
        assert (done.returncode != 0, hub.asked) == (True, []), done.stdout
        assert "zq81x7kk" not in done.stdout + done.stderr


def test_a_found_setting_never_changes_a_files_server(project, llama_8b, hub):
    hub.repos["acme/8b"] = llama_8b
    (project / "pod.yaml").write_text(deployment("--model acme/8b --max-model-len 2048", card="nvidia-tesla-t4"))
    assert check(project, "quantize = 'nf4'", "-f", "pod.yaml", env=hub.env).returncode == 1


def test_a_snapshot_in_a_found_fleet_may_not_be_a_link_out(project, tmp_path_factory):
    (project / "fleet").mkdir()
    (project / "fleet/a.json").symlink_to(tmp_path_factory.mktemp("outside") / "a.json")
    cli("snapshot", "-o", (project / "fleet/a.json").resolve())
    assert "`machine`" in check(project, "machine = 'fleet'").stderr
