"""The support engineer's side: replay, diff, and what is safe to paste."""

import json
import socket

import pytest
from msgspec.structs import replace

import doctor
from doctor.report.diff import diff
from doctor.report.redaction.redact import redacted
from tests.support.deploys import DRIVER, cli, gpu, machine
from tests.support.environments import cuda_python, write_snapshot
from tests.support.faults import python_with


@pytest.fixture
def ticket(tmp_path, llama_8b):
    python = cuda_python(tmp_path / "env")

    def make(hardware, name="report.json", **settings):
        report = doctor.check(
            llama_8b, python=python, machine=write_snapshot(tmp_path / "m.json", hardware), **settings
        )
        (tmp_path / name).write_text(report.to_json())
        return report, tmp_path / name

    return make


def test_a_replay_gives_the_same_findings_and_shows_what_would_help(ticket):
    report, path = ticket(machine("T4"))
    assert report.root_cause == "memory.vram"
    assert doctor.check(replay=path).findings == report.findings
    assert doctor.check(replay=path, gpu="A100").verdict == "pass"
    assert doctor.check(replay=path, ignore="memory.vram").exit_code == 0
    with pytest.raises(doctor.UsageError, match="cannot change --model-id"):
        doctor.check("other/model", replay=path)


def test_a_launch_commands_settings_can_be_changed_in_a_replay(tmp_path, llama_8b):
    report = doctor.check(command=f"vllm serve {llama_8b} --dtype bfloat16", gpu="V100-32GB")
    (tmp_path / "r.json").write_text(report.to_json())
    again = doctor.check(replay=tmp_path / "r.json", dtype="half")
    assert (report.root_cause, again.root_cause, again.request.launch.arguments[-1]) == (
        "dtype.supported",
        None,
        "float16",
    )


def test_a_crash_counts_while_the_plan_stands_and_is_not_retested_otherwise(tmp_path, tiny):
    report = doctor.check(tiny, device="cpu", python=python_with(tmp_path / "p", "os.abort()"))
    (tmp_path / "r.json").write_text(report.to_json())
    same, other = (doctor.check(replay=tmp_path / "r.json", **change) for change in ({}, {"dtype": "float32"}))
    assert (same.verdict, same.findings, same.depth_reached) == ("fail", report.findings, "probe")
    assert other.verdict == "incomplete"
    assert any(each.summary.startswith("Not retested") for each in other.findings)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_that_was_saved_another_way_reads_the_same(ticket, encoding):
    report, path = ticket(machine("T4"))
    path.write_text(
        json.dumps(json.loads(path.read_text()), sort_keys=True, indent=4), encoding=encoding, newline="\r\n"
    )
    assert doctor.check(replay=path).findings == report.findings


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"schema_version": 1, "ki', "not whole JSON"),
        ("[]", "not written by llmdoctor"),
        ('{"schema_version": 2, "kind": "check"}', "Upgrade"),
        ('{"schema_version": 1, "kind": "check"}', "not a valid report"),
    ],
)
def test_a_file_that_is_no_report_says_why(tmp_path, content, message):
    (tmp_path / "r.json").write_text(content)
    with pytest.raises(doctor.UsageError, match=message):
        doctor.check(replay=tmp_path / "r.json")


def test_diff_puts_the_likeliest_culprit_first(ticket):
    good, good_path = ticket(machine("A10G"), "good.json")
    old_driver = machine(gpu("A10G", used_mib=9000), nvidia=replace(DRIVER, version="470.1", cuda=(11, 4)))
    bad, bad_path = ticket(old_driver, "bad.json", max_total_tokens=1024)
    assert [change.topic for change in diff(good, bad).changes] == ["driver", "setting", "memory"]
    hungry, _ = ticket(machine("A10G", nvidia=replace(DRIVER, version="590.1")), batch_size=64)
    assert [change.name for change in diff(good, hungry).changes] == ["batch-size", "headroom", "driver"]
    assert "580.65.06 (CUDA 13.0) -> 470.1 (CUDA 11.4)" in cli("diff", good_path, bad_path).stdout
    assert "Nothing" in cli("diff", good_path, good_path).stdout


PLANTED = {
    "token": "hf_" + "Ab1" * 11,
    "from the environment": "tr0ub4dor-and-3",
    "in the command": "cmd-key-8842",
    "second key": "cmd-key-9953",
    "wrapper": "wrapped-value-17",
    "url": "url-pa55",
    "user": "marguerite",
    "other host": "gpu-node-17",
}


def leaks(folder, *done):
    text = "".join(each.stdout + each.stderr for each in done) + "".join(
        file.read_text() for file in folder.glob("out*")
    )
    assert len(text) > 1000
    return [place for place, secret in PLANTED.items() if secret in text.replace("\\", "")]


def test_no_planted_secret_reaches_any_output(tmp_path, tiny):
    home = tmp_path / PLANTED["user"]
    home.mkdir()
    model = tiny.rename(home / "tiny")
    message = f"no {PLANTED['token']} for https://bob:{PLANTED['url']}@{PLANTED['other host']}/x"
    python = python_with(home / "python", f"raise RuntimeError({message!r} + ' ' + os.environ['DB_PASSWORD'])")
    env = {
        "HOME": str(home),
        "LOGNAME": PLANTED["user"],
        "HF_TOKEN": PLANTED["token"],
        "DB_PASSWORD": PLANTED["from the environment"],
    }
    env |= {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(tmp_path / "out-summary")}

    def run(name, *arguments):
        outputs = [
            word for suffix in ("txt", "md", "xml", "json") for word in ("-o", tmp_path / f"out-{name}.{suffix}")
        ]
        return cli(arguments[0], *outputs, *arguments[1:], env=env)

    server = f"vllm serve {model} -tp 3 --api-key {PLANTED['in the command']} {PLANTED['second key']} --hf-token={PLANTED['token']}"
    (home / "log").write_text(
        f"{PLANTED['user']}@{PLANTED['other host']}:~$ {server}\nTraceback (most recent call last):\n"
        f'  File "/home/{PLANTED["user"]}/a.py", line 1, in b\n'
        f"RuntimeError: CUDA out of memory on {PLANTED['other host']}, api_key='{PLANTED['in the command']}' {message}\n"
    )
    done = [
        run("traceback", "check", "-v", "--model-id", model, "--python", python, "--device", "cpu"),
        run("shell", "check", "--gpu", "4xL4", "--", "sh", "-c", f"MY_SETTING='{PLANTED['wrapper']} x' {server}"),
        run(
            "docker",
            "check",
            "--gpu",
            "4xL4",
            "--",
            "docker",
            "run",
            "--gpus=all",
            "-e",
            f"MY_SETTING={PLANTED['wrapper']}",
            f"-v{home}:{home}",
            "vllm/vllm-openai",
            *server.split()[2:],
        ),
        run("log", "explain", home / "log"),
        cli("snapshot", env=env),
        cli("diff", tmp_path / "out-shell.json", tmp_path / "out-traceback.json", env=env),
        cli("check", "--config", home / "absent.toml", env=env),
    ]
    assert [each.returncode for each in done] == [1, 1, 1, 1, 0, 0, 2]
    assert leaks(tmp_path, *done) == []
    assert doctor.check(replay=tmp_path / "out-docker.json").root_cause == "parallel.shape"


@pytest.mark.parametrize(
    "text",
    [
        "--max-total-tokens 4096 --max-input-tokens=9",
        "eos_token=</s> pad_token_id=2",
        "KeyError: 'bundles'",
        "first token: 3 s",
        "Basic authentication failed",
        "sort_key=length token='<|im_end|>' key: model.layers.0",
        "task-specific-parameters-of-this-model",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert redacted(text) == text


def test_this_machines_name_is_taken_out(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "rack4.corp.example")
    assert redacted("rank 0 on rack4 (rack4.corp.example) died") == "rank 0 on [host] ([host]) died"


@pytest.mark.parametrize(
    "form",
    [
        "PGPASSWORD={}",
        "REDIS_PASS={}",
        "{{'secretKey': '{}'}}",
        "Authorization: Token {}",
        "token: {}",
        "cut short: api_key='{}",
        "apiKey: {}",
        "'Cookie': 'id={}'",
        "?X-Amz-Signature={}",
        "[bob@{0} ~]$ ping {0}",
        "NCCL_COMM_ID={}:23",
        "--hostname {}",
    ],
)
def test_each_way_in_which_a_log_names_a_secret_or_a_host(form):
    assert "zq81x7kk" not in redacted(form.format("zq81x7kk"))


def test_a_replay_can_change_the_driver_and_keeps_it_with_other_gpus(ticket):
    _, path = ticket(machine("A100", nvidia=replace(DRIVER, version="470.1", cuda=(11, 4))))
    changes = ({}, {"gpu": "H100"}, {"driver": "580"})
    assert [doctor.check(replay=path, **change).root_cause for change in changes] == ["gpu.driver", "gpu.driver", None]


def test_an_output_never_replaces_an_input_and_keeps_its_permissions(ticket, tmp_path):
    _, path = ticket(machine("T4"))
    assert cli("check", "--replay", path, "-o", path).returncode == 2
    (tmp_path / "private.json").touch(0o600)
    cli("check", "--replay", path, "-o", tmp_path / "private.json")
    assert (tmp_path / "private.json").stat().st_mode & 0o777 == 0o600


def test_diff_sees_the_value_of_a_flag_that_is_not_modelled(tiny):
    old, new = (doctor.check(command=f"vllm serve {tiny} --block-size {size}", gpu="L4") for size in (16, 32))
    assert [(change.name, change.old, change.new) for change in diff(old, new).changes] == [
        ("--block-size", "16", "32")
    ]
