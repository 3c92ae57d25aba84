"""What earlier releases offered and wrote still works.

Release 4532ea9 made the files in tests/formats, and 810e536 (0.1.0) those in its folder there, where only the paths of
the machine that ran it were replaced.
"""

import json
import shutil
from pathlib import Path

import msgspec
import pytest

import doctor
from doctor.config.files import choose_config
from doctor.report.documents import read_machine, read_report_or_set
from doctor.report.redaction.known_secrets import KnownSecrets
from tests.support import checkpoints
from tests.support.deploys import cli, cli_report, finding, judged
from tests.support.plugins import install
from tests.support.surface import surface

FORMATS = Path(__file__).parents[1] / "formats"
REPORTS = sorted(FORMATS.glob("report-1*.json"))
RELEASE = FORMATS / "810e536"
DOCUMENTS = sorted([*RELEASE.glob("report-*.json"), *RELEASE.glob("set-*.json")])
API, SETTINGS = (json.loads((FORMATS / f"{name}-1.json").read_text()) for name in ("api", "settings"))


def within(old, new):
    if isinstance(old, dict):
        return all(key in new and within(value, new[key]) for key, value in old.items())
    return len(old) == len(new) and all(map(within, old, new)) if isinstance(old, list) else old == new


def by_position(parameters):
    return parameters[: parameters.index("*")] if "*" in parameters else parameters


@pytest.mark.parametrize("name", API)
def test_every_public_name_takes_and_offers_what_it_did(name):
    old, new = API[name], surface()[name]
    assert old.get("value") == new.get("value")
    assert set(old.get("members", ())) <= {*new.get("members", ())}
    before, now = old.get("parameters", []), new.get("parameters", [])
    assert set(before) <= set(now)
    assert by_position(now)[: len(by_position(before))] == by_position(before)
    assert [added for added in set(now) - set(before) if "=" not in added and added != "*"] == []


@pytest.mark.parametrize("command", SETTINGS["flags"])
def test_every_flag_is_still_offered(command):
    words = cli(command, "--help").stdout.replace(",", " ").split()
    assert [flag for flag in SETTINGS["flags"][command] if flag not in words] == []


@pytest.mark.parametrize("path", REPORTS, ids=lambda path: path.name)
def test_a_report_opens_whole_and_replays_to_the_same_plan_and_cause(path):
    old = json.loads(path.read_text())
    assert within(old, json.loads(read_report_or_set(path).to_json()))
    new = json.loads(doctor.check(replay=path).to_json())
    assert (new["verdict"], new["root_cause"]) == (old["verdict"], old["root_cause"])
    assert all(old["memory"][part] == new["memory"][part] for part in ("weights_bytes", "kv_bytes", "overhead_bytes"))
    assert old["memory"].keys() <= new["memory"].keys()
    assert old.keys() <= new.keys()
    assert old["plan"].keys() <= new["plan"].keys()
    assert within(old["request"], new["request"])
    assert cli("diff", path, path).returncode == 0


def test_what_a_report_said_in_prose_still_decides(tmp_path):
    old = json.loads((FORMATS / "report-1.json").read_text())
    broken = {"name": "torch/_C.so", "path": "/x", "is_root": True, "unreadable": "it is truncated"}
    old["facts"]["stack"]["libraries"] = [broken]
    (tmp_path / "old.json").write_text(json.dumps(old))
    assert judged(doctor.check(replay=tmp_path / "old.json")).statuses("binary.links") == {"fail"}


def verdicts(document):
    members = [(each["name"], each["verdict"], each["root_cause"]) for each in document.get("reports", ())]
    return document["verdict"], document["root_cause"], document["depth_reached"], members


@pytest.mark.parametrize("path", DOCUMENTS, ids=lambda path: path.name)
def test_a_report_or_a_set_of_the_last_release_opens_whole(path):
    assert within(json.loads(path.read_text()), json.loads(read_report_or_set(path).to_json()))


@pytest.mark.parametrize("path", DOCUMENTS, ids=lambda path: path.name)
def test_it_replays_to_its_recorded_verdicts(path):
    assert verdicts(json.loads(doctor.check(replay=path).to_json())) == verdicts(json.loads(path.read_text()))


@pytest.mark.parametrize("path", [FORMATS / "snapshot-1.json", RELEASE / "snapshot.json"], ids=lambda path: path.name)
def test_a_snapshot_opens_whole_and_is_judged(tiny, path):
    assert within(json.loads(path.read_text())["machine"], msgspec.json.decode(msgspec.json.encode(read_machine(path))))
    assert doctor.check(tiny, machine=path).facts.machine.gpus == read_machine(path).gpus


def test_a_config_gives_the_same_request(tmp_path, hub):
    shutil.copy(FORMATS / "config-1.toml", tmp_path / "llmdoctor.toml")
    hub.repos["acme/llm"] = checkpoints.llama(tmp_path / "llm")
    done = cli("check", cwd=tmp_path, env=hub.env)
    assert done.stdout.startswith("#")
    assert within(SETTINGS["request"], json.loads((tmp_path / "report.json").read_text())["request"])


@pytest.mark.parametrize("name", ["config-files.toml", "config-elsewhere.toml"])
def test_a_config_of_the_last_release_gives_the_same_settings(name, monkeypatch):
    monkeypatch.chdir(RELEASE)
    assert choose_config(name, False, KnownSecrets()).settings == json.loads(Path("settings.json").read_text())[name]


def test_its_config_still_judges_a_file_on_each_machine(tmp_path):
    shutil.copy(RELEASE / "config-files.toml", tmp_path)
    checkpoints.llama(tmp_path / "llm")
    (tmp_path / "shared").mkdir()
    (tmp_path / "serve.sh").write_text("vllm serve ./llm\n")
    _, report = cli_report("--config", "config-files.toml", cwd=tmp_path)
    assert report["depth_requested"] == "dry-run"
    assert [each["name"] for each in report["reports"]] == ["serve.sh on L4", "serve.sh on 2xH100"]


def test_the_example_plugin_works_unchanged(tmp_path, tiny):
    env = install(
        tmp_path,
        (FORMATS / "plugin_1.py").read_text(),
        observers={"open_files": "observe"},
        checks={"open_files": "check_open_files"},
    )
    _, report = cli_report("--model", tiny, "--depth", "static", "--device", "cpu", env=env)
    assert finding(report, "host.open_files")["summary"] == "101 files may be open"
