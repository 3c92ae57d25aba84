"""A first start: compiles that outlast the time limit, tools beside the interpreter, and SDPA's back ends."""

import os
import shutil
import sys

import pytest

from doctor.pipeline.request import make_request
from doctor.process import Child
from doctor.progress import Progress
from doctor.runners import time_limits as patience
from doctor.runners.activation import activated
from doctor.runners.time_limits import Container, Wait
from doctor.runners.worker import Worker
from doctor.target import Target
from tests.support.faults import python_patching

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="its stand-ins are Linux programs")

SPIN = "while :; do :; done"
LIMIT = 2


@pytest.fixture
def compiler(tmp_path):
    """A shell under the name of CUDA's assembler."""
    return shutil.copy("/bin/sh", tmp_path / "ptxas")


def waited(script, extends, owner="warmup.run", container=None):
    with Child(["/bin/sh", "-c", script], {}, os.environ) as child:
        wait = Wait(child, LIMIT, extends=extends, container=container)
        list(wait.ticks())
        return wait.failure("starting", owner) if child.timed_out else None, child.elapsed


def test_a_busy_compiler_outlasts_the_default_limit(compiler):
    failure, seconds = waited(f"timeout 4 {compiler} -c '{SPIN}'", extends=True)
    assert (failure, seconds > LIMIT + 1) == (None, True)


def test_so_do_many_short_ones():
    failure, seconds = waited(f"for _ in $(seq 40); do timeout 0.1 sh -c '{SPIN}'; done", extends=True)
    assert (failure, seconds > LIMIT + 1) == (None, True)


def test_so_does_reading_weights():
    failure, _ = waited("timeout 4 cat /dev/zero > /dev/null", extends=True)
    assert failure is None


def test_the_users_limit_holds_and_leaves_the_question_open(compiler):
    failure, seconds = waited(f"{compiler} -c '{SPIN}'", extends=False)
    assert (failure.inconclusive, failure.summary) == (True, "The time ran out after 2 s, while starting")
    assert seconds < LIMIT + 1.5


def test_the_overtime_ends(compiler, monkeypatch):
    monkeypatch.setattr(patience, "OVERTIME_SECONDS", 1)
    failure, _ = waited(f"{compiler} -c '{SPIN}'", extends=True)
    assert (failure.inconclusive, failure.summary) == (True, "The time ran out after 3 s, while starting")


@pytest.mark.parametrize("script", ["sleep 600", "while :; do echo still waiting; sleep 0.2; done"])
def test_a_hang_still_fails_on_time(script):
    failure, _ = waited(script, extends=True)
    assert (failure.inconclusive, failure.summary) == (False, "No answer in 2 s, while starting")


def test_a_hang_after_a_compile_fails(compiler):
    failure, seconds = waited(f"timeout 3 {compiler} -c '{SPIN}'; sleep 600", extends=True)
    assert (failure.inconclusive, 3 < seconds < 8) == (False, True)


@pytest.mark.parametrize(("owner", "is_open"), [("gpu.peers", False), ("warmup.run", True)])
def test_a_spin_earns_no_time_and_fails_where_there_is_nothing_to_compute(owner, is_open):
    failure, _ = waited(SPIN, extends=True, owner=owner)
    assert (failure.inconclusive, " 2 s" in failure.summary) == (is_open, True)


def test_a_compiler_in_a_container_is_seen(compiler, tmp_path):
    runtime = tmp_path / "runtime"
    with Child([compiler, "-c", SPIN], {}, {}) as contained:
        runtime.write_text(f'#!/bin/sh\n[ "$1 $4" = "inspect server" ] && echo {contained.processes()[0].pid}\n')
        runtime.chmod(0o755)
        failure, _ = waited("sleep 4", extends=True, container=Container([runtime, "run", "--name", "server"], {}))
    assert failure is None


@pytest.mark.parametrize(
    ("settings", "command", "is_found"),
    [
        ({"python": "ENV"}, "vllm serve m", True),
        ({"python": "ENV"}, "", True),
        ({}, "vllm serve m", True),
        ({}, "ENV/bin/vllm serve m", False),
        ({"python": "ENV"}, "PATH=/usr/bin vllm serve m", False),
    ],
)
def test_the_tools_of_a_named_environment_are_on_path(tmp_path, settings, command, is_found):
    (tmp_path / "bin").mkdir()
    (tmp_path / "pyvenv.cfg").touch()
    ninja = shutil.copy("/bin/true", tmp_path / "bin" / "ninja")
    settings = {name: str(tmp_path) for name in settings}
    request = make_request(settings, command.replace("ENV", str(tmp_path)).split())
    target = activated(Target.here(), request, str(tmp_path / "bin" / "python"))
    assert (target.which("ninja") == str(ninja)) == is_found


def test_an_interpreter_outside_any_environment_changes_no_path(tmp_path):
    target = Target.here()
    assert activated(target, make_request({}, []), str(tmp_path / "python")) == target


@pytest.mark.live
@pytest.mark.parametrize("is_reached", [True, False])
def test_a_broken_back_end_fails_only_where_torch_would_reach_it(tmp_path, is_reached):
    patch = f"""
def choice(*_, **__):
    ahead = {is_reached} or not torch.backends.cuda.math_sdp_enabled()
    return int(torch.nn.attention.SDPBackend.CUDNN_ATTENTION if ahead else torch.nn.attention.SDPBackend.MATH)
def broken(*_, **__):
    raise RuntimeError("cuDNN Frontend error: No execution plans support the graph.")
torch._fused_sdp_choice, torch.nn.functional.scaled_dot_product_attention = choice, broken
"""
    job = {"kind": "attention.sdpa", "backend": "CUDNN_ATTENTION", "device": "cpu", "dtype": "float32", "head_dim": 64}
    with Worker(str(python_patching(tmp_path, patch)), os.environ, Progress()) as worker:
        result = worker.probe("sdpa (cuDNN)", "attention.supported", job, 120)
    assert (result.failure is not None, result.skipped is None) == (is_reached, is_reached)
