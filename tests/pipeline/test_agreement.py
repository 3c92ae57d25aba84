"""One deploy gets the same findings however it is asked about."""

import json
import shlex
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, seed, settings
from hypothesis import strategies as st

import doctor
from doctor.facts.stack import Stack
from doctor.pipeline import software

COMMANDS = {
    "vllm": ("0.35.0", "vllm serve {}", "--max-model-len", "--tensor-parallel-size"),
    "sglang": ("1.0.1", "python -m sglang.launch_server --model-path {}", "--context-length", "--tp-size"),
    "tgi": ("3.3.7", "text-generation-launcher --model-id {}", "--max-total-tokens", "--num-shard"),
}
DEEPER = f"--hf-overrides {shlex.quote(json.dumps({'num_hidden_layers': 64}))}"
FLAGS = (
    "--dtype float16",
    "--dtype bfloat16",
    "--kv-cache-dtype fp8_e5m2",
    "--quantization fp8",
    "--no-such-flag",
    DEEPER,
)
CARDS = ("T4", "L4", "A100-80GB", "H100", "RTX-5090", "MI300X")
OTHER_CARD = "8xB200"
few = settings(
    max_examples=25, deadline=None, database=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


@pytest.fixture(autouse=True)
def no_installed_engine(monkeypatch):
    """Reading the packages would be most of each check's time, and a what-if passes over them."""
    monkeypatch.setattr(software, "observe_software", lambda *_: Stack())


@pytest.fixture
def models(llama_8b, llama_70b):
    return {"8b": llama_8b, "70b": llama_70b}


def said(report):
    """Gives all but the fixes, which a file words in its own way."""
    return report.verdict, report.root_cause, [(each.id, each.status, each.summary) for each in report.findings]


def replayed(report):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "report.json").write_text(report.to_json())
        return doctor.check(replay=Path(folder, "report.json"))


def in_a_file(lines, **asked):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "serve.sh").write_text("\n".join(lines))
        return doctor.check(file=folder, **asked)


@seed(21)
@few
@example(engine="vllm", size="8b", card="H100", count=1, shards=1, context=4096, flags=[DEEPER])
@given(
    engine=st.sampled_from(list(COMMANDS)),
    size=st.sampled_from(["8b", "70b"]),
    card=st.sampled_from(CARDS),
    count=st.sampled_from([1, 2, 4]),
    shards=st.sampled_from([1, 2, 3, 4]),
    context=st.sampled_from([2048, 8192, 500_000]),
    flags=st.lists(st.sampled_from(FLAGS), max_size=2, unique_by=lambda flag: flag.split()[0]),
)
def test_a_command_a_file_a_fleet_and_a_replay_agree(models, engine, size, card, count, shards, context, flags):
    version, start, length_flag, shard_flag = COMMANDS[engine]
    plain = start.format(models[size])
    command = " ".join([plain, f"{length_flag} {context} {shard_flag} {min(shards, count)}", *flags])
    asked = {"gpu": f"{count}x{card}", "engine_version": version, "depth": "static"}
    alone = doctor.check(command=command, **asked)
    fleet = doctor.check(command=command, **asked | {"gpu": [OTHER_CARD, asked["gpu"]]})
    file = in_a_file([plain, command], **asked)
    ways = {
        "fleet": fleet.reports[1],
        "file": file.reports[1],
        "replay": replayed(alone),
        "replayed fleet": replayed(fleet).reports[1],
        "replayed file": replayed(file).reports[1],
    }
    assert {way: said(report) for way, report in ways.items()} == dict.fromkeys(ways, said(alone))


@seed(21)
@settings(few, max_examples=12)
@given(
    engine=st.sampled_from(list(COMMANDS)),
    size=st.sampled_from(["8b", "70b"]),
    card=st.sampled_from(["L4", "L40S", "H100", "MI300X"]),
    context=st.sampled_from([2048, 8192]),
)
def test_a_row_of_fit_is_what_its_command_gets_alone_and_in_a_file(models, engine, size, card, context):
    version = COMMANDS[engine][0]
    fit = doctor.fit(
        models[size], engine=engine, engine_version=version, gpu=f"8x{card}" if size == "70b" else card, context=context
    )
    assert fit.rows or fit.refused
    for row in fit.rows:
        asked = {"gpu": row.gpu, "engine_version": version, "depth": "static"}
        alone = doctor.check(command=row.command, **asked)
        warnings = {each.summary for each in alone.findings if each.status == "warn" and each.id != "memory.vram"}
        assert (alone.verdict, set(row.not_checked) <= set(alone.not_checked)) == (row.verdict, True)
        assert warnings <= set(row.warnings)
        assert said(in_a_file([row.command], **asked).reports[0]) == said(alone)


ON_A_FLEET = {"engine_version": "0.35.0", "depth": "static"}


def test_a_command_that_spans_machines_gets_the_same_ranks_in_a_file(llama_70b):
    command = f"vllm serve {llama_70b} -tp 4 -pp 2 --distributed-executor-backend ray --max-model-len 4096"
    alone = doctor.check(command=command, gpu="3x4xL40S", **ON_A_FLEET)
    file = in_a_file([command], gpu="3x4xL40S", **ON_A_FLEET)
    assert [each.request.assignment.first_rank for each in file.reports[:2]] == [0, 4]
    assert (said(file), list(map(said, file.reports))) == (said(alone), list(map(said, alone.reports)))


def test_neighbours_count_on_each_of_several_alike_machines(llama_8b):
    lines = [f"vllm serve {llama_8b} --port {port} &" for port in (1, 2)]
    one = in_a_file([*lines, "wait"], gpu="H100", **ON_A_FLEET)
    fleet = in_a_file([*lines, "wait"], gpu="3x1xH100", **ON_A_FLEET)
    assert [each.root_cause for each in one.reports] == [None, "memory.vram"]
    expected = [said(each) for each in one.reports for _ in range(3)]
    assert list(map(said, fleet.reports)) == list(map(said, replayed(fleet).reports)) == expected


def test_the_limit_on_searches_for_a_fix_counts_servers_and_not_machines(llama_8b):
    lines = [f"vllm serve {llama_8b} --port {port} --max-model-len 500000" for port in range(1, 8)]
    reports = in_a_file(lines, gpu=["H100", "H200"], **ON_A_FLEET).reports
    searched = [any(each.fix and each.fix.tried for each in report.findings) for report in reports]
    assert searched == [True] * 10 + [False] * 4


def test_a_replay_on_another_card_writes_no_option_of_the_doctors_into_the_command(llama_8b, tmp_path):
    (tmp_path / "r.json").write_text(doctor.check(command=f"vllm serve {llama_8b}", gpu="H100", **ON_A_FLEET).to_json())
    assert doctor.check(replay=tmp_path / "r.json", gpu="T4").request.launch.arguments == (str(llama_8b),)
