import json
import venv
from importlib import resources

import jsonschema
import pytest

import doctor
from doctor.report.schema import report_schema
from tests.support import checkpoints
from tests.support.deploys import cli, cli_report, finding
from tests.support.driver import A10G

STATIC = ("--depth", "static")
SCHEMA = (resources.files("doctor.data") / "report.schema.json").read_text()


def test_the_shipped_schema_is_current():
    assert json.loads(SCHEMA) == json.loads(report_schema()), "run `make docs`"


@pytest.mark.parametrize(
    ("arguments", "code", "verdict"),
    [
        (["--device", "cpu"], 0, "pass"),
        (["--device", "cpu", "--dtype", "fp16"], 0, "warn"),
        (["--device", "cpu", "--dtype", "fp16", "--fail-on", "warn"], 1, "warn"),
        (["--device", "mps"], 1, "fail"),
    ],
)
def test_exit_codes_and_schema(tiny, arguments, code, verdict):
    found, report = cli_report("--model", tiny, *STATIC, *arguments)
    assert (found, report["verdict"]) == (code, verdict)
    jsonschema.validate(report, json.loads(SCHEMA))


def test_an_interpreter_without_the_engine_is_incomplete(tiny, tmp_path):
    venv.create(tmp_path / "empty")
    code, report = cli_report("--model", tiny, "--python", tmp_path / "empty", "--device", "cpu")
    assert (code, report["depth_reached"]) == (3, "static")
    assert str(tmp_path / "empty/bin/python") in finding(report, "engine.packages")["summary"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--quantize", "nf5"], "Did you mean nf4?"),
        (["--dtype", "bflaot16"], "Did you mean bfloat16?"),
        (["--max-total-tokens", "lots"], "such as 4096"),
        (["--batch-size", "0"], "--batch-size"),
        (["--timeout", "-1"], "--timeout"),
        (["--python", "/no/such/python"], "does not exist"),
        (["--python", "/bin/false"], "did not answer"),
        (["--ignore", "memory.vran"], "Did you mean memory.vram?"),
        (["--model-id", ""], "is empty"),
        (["--depth", "warmup"], "needs --model-id"),
        (["--output", "/no/such/report.json"], "does not exist"),
        (["--output", "report.pdf"], ".json"),
    ],
)
def test_a_wrong_call_gets_one_message_and_exit_2(arguments, words):
    done = cli("check", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr.splitlines()[-1]


def test_the_terminal_report_leads_with_the_cause_and_fits_80_columns(llama_8b, standin_driver, tmp_path):
    env = standin_driver([A10G | {"used": 12000}]) | {"COLUMNS": "80"}
    done = cli("check", "--model", llama_8b, "--quantize", "int8", "--output", tmp_path / "r.json", env=env)
    lines = done.stdout.splitlines()
    assert lines[0].startswith(" FAIL")
    assert "gpu.visible" in lines[lines.index("Root cause") + 1]
    assert "so bitsandbytes.build" in done.stdout
    assert max(len(line) for line in lines if "$ " not in line) <= 80
    assert json.loads((tmp_path / "r.json").read_text())["root_cause"] == "gpu.visible"


def test_text_from_a_model_stays_text_even_in_ascii(tmp_path):
    folder = checkpoints.llama(tmp_path / "é", model_type="[red]x\x1b[2J")
    done = cli("check", "--model", folder, env={"PYTHONIOENCODING": "ascii"})
    assert "[red]x\\x1b[2J" in done.stdout
    assert done.stdout.isascii()


def test_checks_lists_and_describes():
    assert "memory.vram" in cli("checks").stdout
    assert "tensor by tensor" in cli("checks", "memory.vram").stdout
    assert cli("checks", "memory").returncode == 2


def test_the_python_api(tiny):
    report = doctor.check(tiny, depth="static", device="cpu", dtype="bf16")
    assert (isinstance(report, doctor.Report), report.exit_code, report.plan.dtype) == (True, 0, "bfloat16")
    with pytest.raises(doctor.UsageError, match="Did you mean quantize"):
        doctor.check(tiny, quantise="nf4")


def test_a_plugin_that_crashes_is_an_error_and_the_run_goes_on(tiny, tmp_path):
    (tmp_path / "acme.py").write_text(
        "from doctor.plugin import check\n@check('acme.ratio')\ndef ratio(facts):\n    yield 1 / 0\n"
    )
    (tmp_path / "acme-1.dist-info").mkdir()
    (tmp_path / "acme-1.dist-info/METADATA").write_text("Name: acme\nVersion: 1\n")
    (tmp_path / "acme-1.dist-info/entry_points.txt").write_text(
        "[llmdoctor.checks]\nacme = acme\ngone = no_such_module\n"
    )
    code, report = cli_report("--model", tiny, *STATIC, "--device", "cpu", env={"PYTHONPATH": str(tmp_path)})
    assert code == 3
    assert {f["id"] for f in report["findings"] if f["status"] == "error"} == {"acme.ratio", "plugin.gone"}
    assert finding(report, "memory.ram")["status"] == "pass"
