"""The doctor outlives the patient, and the patient never outlives the doctor."""

import signal
import subprocess
import time

import psutil
import pytest
from msgspec.structs import replace

import doctor
from doctor.facts.runs import Sample, Used, Warmup
from tests.support.deploys import LLMDOCTOR, cli_report, facts_of, judge_facts, judged, machine
from tests.support.faults import python_with

MISLEADING = """
try:
    raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
except RuntimeError:
    raise RuntimeError("CUDA out of memory") from None
"""
UNKNOWN_UNDER_MEMORY = MISLEADING.replace("CUDA error: no kernel image is available", "shapes differ")


@pytest.mark.parametrize(
    ("fault", "cause", "words"),
    [
        ("os.kill(os.getpid(), signal.SIGILL)", "cpu.instructions", "SIGILL"),
        ("import ctypes; ctypes.string_at(0)", "warmup.run", "SIGSEGV"),
        ("print('giving up', file=sys.stderr); os._exit(7)", "warmup.run", "giving up"),
        ("time.sleep(600)", "warmup.run", "No answer in 3 s, while importing torch"),
        (MISLEADING, "gpu.kernels", "no kernel image"),
        (UNKNOWN_UNDER_MEMORY, "warmup.run", "summary='RuntimeError: shapes differ"),
        ("raise RuntimeError('CUDA out of memory. Tried to allocate 2 GiB')", "memory.vram", "2 GiB"),
    ],
)
def test_a_death_becomes_a_finding_under_its_cause(tmp_path, fault, cause, words):
    result = judged(doctor.check(python=python_with(tmp_path, fault), device="cpu", timeout=3))
    assert result.root_cause == cause
    assert words in result.text(cause)


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_doctor_leaves_no_process(tmp_path, number):
    pids = tmp_path / "pids"
    fault = (
        f"helper = subprocess.Popen(['sleep', '600'], start_new_session=True)\n"
        f"open('{pids}', 'w').write(f'{{os.getpid()}} {{helper.pid}}')\ntime.sleep(600)"
    )
    command = [LLMDOCTOR, "check", "--device", "cpu", "--python", python_with(tmp_path, fault)]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731  (a background shell ignores it)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=restore) as process:
        wait_until(lambda: pids.exists() and pids.read_text())
        process.send_signal(number)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode in (128 + number, -number)
    wait_until(lambda: not any(running(int(pid)) for pid in pids.read_text().split()))


def test_static_depth_imports_neither_torch_nor_transformers_in_any_process(tiny, tmp_path):
    log = tmp_path / "imports"
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nlog = open('{log}', 'a', 1)\n"
        "sys.addaudithook(lambda event, arguments: event == 'import' and log.write(arguments[0] + '\\n'))\n"
    )
    code, _ = cli_report(
        "--model-id", tiny, "--quantize", "nf4", "--depth", "static", env={"PYTHONPATH": str(tmp_path)}
    )
    imported = {name.partition(".")[0] for name in log.read_text().split()}
    assert code == 0
    assert {"typer", "pynvml", "kernels_probe"} <= imported  # so the children were watched too
    assert not imported & {"torch", "transformers", "bitsandbytes"}


AS_PLANNED = Used(model_class="M", devices=("cuda:0",), dtype="bfloat16", attention="sdpa", quantized_modules=9)


@pytest.mark.parametrize(
    ("change", "findings"),
    [
        ({}, {}),
        ({"devices": ("cpu",)}, {"gpu.visible": "fail"}),
        ({"devices": ("cuda:0", "meta")}, {"memory.vram": "fail"}),
        ({"attention": "eager"}, {"attention.supported": "warn"}),
        ({"quantized_modules": 0}, {"quant.supported": "warn"}),
        ({"dtype": "float32"}, {"dtype.supported": "warn"}),
    ],
)
def test_a_silent_fallback_is_a_finding(tiny, change, findings):
    facts = replace(facts_of(machine("A10G"), tiny, quantize="nf4"), warmup=Warmup(used=replace(AS_PLANNED, **change)))
    assert {f.id: f.status for f in judge_facts(facts, "warmup").findings if f.status != "pass"} == findings


def test_exclamation_marks_fail(tiny):
    warmup = Warmup(used=AS_PLANNED, samples=(Sample(prompt="Hi", text="!" * 12, tokens=12, distinct_tokens=1),))
    assert judge_facts(replace(facts_of(machine("A10G"), tiny), warmup=warmup), "warmup").root_cause == "warmup.output"
