"""A deploy file can make the doctor read only what is in the checkout, or is allowed."""

import msgspec
import pytest

import doctor
from doctor.errors import UsageError
from tests.support.declared import write

PRIVATE = "/runners-own"
SERVICE = "services:\n  llm:\n    image: vllm/vllm-openai:v0.11.1\n    gpus: all\n"
UNIT = "[Service]\nExecStart=/usr/bin/vllm serve ${{MODEL}}\nEnvironmentFile={}\n"
OUTSIDE_FILES = {
    "vars": f"MODEL={PRIVATE}\n",
    "flags.yaml": f"model: {PRIVATE}\n",
    "base.yaml": f"{SERVICE}    command: {PRIVATE}\n",
    "start.sh": f"#!/bin/sh\nvllm serve {PRIVATE}\n",
    "Dockerfile": f'FROM vllm/vllm-openai\nCMD ["{PRIVATE}"]\n',
}
READERS = [
    ("a.sh", "source OUT/vars\nvllm serve $MODEL\n"),
    ("a.sh", "bash OUT/start.sh\n"),
    ("a.sh", "vllm serve --config OUT/flags.yaml\n"),
    ("a.sh", "vllm serve --config link/flags.yaml\n"),
    ("a.sh", "docker run --gpus 1 --env-file OUT/vars --entrypoint sh vllm -c 'vllm serve $MODEL'\n"),
    ("compose.yaml", SERVICE + "    env_file: ../outside/vars\n    entrypoint: sh -c 'vllm serve $$MODEL'\n"),
    ("compose.yaml", SERVICE + "    volumes: [OUT:/o]\n    entrypoint: /o/start.sh\n"),
    ("compose.yaml", SERVICE + "    volumes: [OUT:/o]\n    command: --config /o/flags.yaml\n"),
    ("compose.yaml", SERVICE + "    build: OUT\n"),
    ("compose.yaml", "services:\n  llm:\n    extends: {file: OUT/base.yaml, service: llm}\n"),
    ("compose.yaml", "include: [link/base.yaml]\n"),
    ("a.service", UNIT.format("OUT/vars")),
    ("a.service", UNIT.format("-OUT/v*")),
    ("a.service", "[Service]\nExecStart=OUT/start.sh\n"),
]


@pytest.fixture
def outside(tmp_path, monkeypatch):
    folder = tmp_path / "outside"
    write({folder / name: text for name, text in OUTSIDE_FILES.items()})
    (tmp_path / "checkout/.git").mkdir(parents=True)
    (tmp_path / "checkout/link").symlink_to(folder)
    monkeypatch.chdir(tmp_path / "checkout")
    return folder


def said(name, **settings):
    try:
        report = doctor.check(file=name, gpu="L4", **settings)
    except UsageError as error:
        return str(error)
    assert report.exit_code == 3  # even an allowed model is out of sight
    return msgspec.json.encode(report).decode()


@pytest.mark.parametrize(("name", "text"), READERS)
def test_a_file_outside_is_read_only_when_it_is_allowed(outside, name, text):
    write({name: text.replace("OUT", str(outside))})
    refused = said(name)
    assert PRIVATE not in refused and "--allow-read" in refused
    assert PRIVATE in said(name, allow_read=outside)


def test_the_whole_checkout_is_in_reach_but_for_gits_own_folder(outside, monkeypatch):
    write(dict.fromkeys(("vars", ".git/vars"), OUTSIDE_FILES["vars"]))
    write({"deploy/a.sh": "source ../vars\nvllm serve $MODEL", "deploy/b.sh": "source ../.git/vars\nvllm serve $MODEL"})
    monkeypatch.chdir("deploy")
    assert PRIVATE in said("a.sh")
    assert PRIVATE not in said("b.sh")


def test_a_file_named_elsewhere_brings_its_folder_but_a_link_in_the_checkout_does_not(outside):
    write({outside / "a.service": UNIT.format(outside / "vars")})
    assert PRIVATE in said(outside / "a.service")
    assert all("--allow-read" in said(name) for name in ("link/a.service", "link"))


def test_a_unit_may_start_a_program_that_is_installed_outside(outside):
    write({outside / "vllm": "#!/usr/bin/python3\n", "a.service": f"[Service]\nExecStart={outside}/vllm serve /m\n"})
    assert doctor.check(file="a.service", gpu="L4").reports[0].request.model_id == "/m"
