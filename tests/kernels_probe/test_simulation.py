"""The engine-neutral half of the dry run, driven by a made-up engine."""

import os
import platform
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from tests.support import checkpoints
from tests.support.toy_driver.runs import GPU, MIB, DryRuns

pytestmark = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x86-64 Linux")

ROOT = Path(__file__).parents[2]
MATRIX = ("F32", [64, 1024])


@pytest.fixture(scope="module")
def dry_run(tmp_path_factory):
    with DryRuns(tmp_path_factory.mktemp("scratch")) as runs:
        yield runs


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield server


def checkpoint(folder, **tensors):
    checkpoints.write_safetensors(folder / "model.safetensors", tensors)
    return folder / "model.safetensors"


def test_weights_and_the_profile_peak_are_counted_without_taking_memory(dry_run, tmp_path):
    large = ("F32", [1 << 18, 1024])
    answer = dry_run("serve", checkpoint(tmp_path, up_weight=large, down_weight=large), 1 << 18)
    assert (answer["outcome"], answer["dtype"], answer["unloaded_weights"]) == ("starts", "cuda:0", [])
    assert (answer["ranks"][0]["weights_bytes"], answer["ranks"][0]["activation_bytes"]) == (2048 * MIB, 257 * MIB)


def test_a_model_larger_than_the_gpu_is_refused(dry_run):
    answer = dry_run("serve", "unread", 1 << 20)
    assert (answer["outcome"], answer["stage"], answer["error"]["out_of_memory"]) == ("refused", "model", True)


def test_a_weight_that_the_checkpoint_lacks_is_named(dry_run, tmp_path):
    answer = dry_run("serve", checkpoint(tmp_path, up_weight=MATRIX))
    assert (answer["outcome"], answer["unloaded_weights"]) == ("starts", ["down_weight"])


@pytest.mark.parametrize("tensors", [{"up_weight": ("F32", [65, 1024])}, {"odd_weight": MATRIX}])
def test_a_checkpoint_that_does_not_fit_is_refused_though_the_control_fails_too(dry_run, tmp_path, tensors):
    file = checkpoint(tmp_path, **tensors)
    answer = dry_run("serve", file, 64, control_arguments=["serve", str(file)])
    assert (answer["outcome"], answer["stage"]) == ("refused", "weights")


def test_a_truncated_checkpoint_is_refused_by_the_installed_safetensors(dry_run, tmp_path):
    file = checkpoint(tmp_path, up_weight=MATRIX)
    os.truncate(file, 1000)
    answer = dry_run("serve", file)
    assert (answer["outcome"], answer["error"]["type"]) == ("refused", "SafetensorError")


def test_a_pickled_checkpoint_is_read_for_its_shapes(dry_run, tmp_path):
    import torch

    file = tmp_path / "pytorch_model.bin"
    torch.save({"up_weight": torch.zeros(64, 1024)}, file)
    assert [dry_run("serve", file, rows)["outcome"] for rows in (64, 32)] == ["starts", "refused"]
    file.write_bytes(bytes(1000))
    assert dry_run("serve", file)["outcome"] == "unknown"


@pytest.mark.parametrize("count", [1, 4])
def test_each_job_sees_its_own_gpus_and_no_real_driver(dry_run, count):
    assert dry_run("describe_gpus", gpus=[GPU] * count)["gaps"] == [f"({count}, 'Toy GPU') ({count}, (9, 0)) 801"]


def test_a_usage_error_keeps_the_parsers_words(dry_run):
    answer = dry_run("parse", "--odd")
    assert (answer["outcome"], answer["error"]["message"]) == ("refused", "unrecognized arguments: --odd")


def test_a_deliberate_error_is_a_refusal_with_its_place(dry_run):
    answer = dry_run("object_to_setting")
    assert (answer["outcome"], answer["error"]["message"]) == ("refused", "block size 7 is not supported")
    assert answer["error"]["engine_place"].endswith(" in object_to_setting")


@pytest.mark.parametrize(
    ("control", "outcome"), [(["divide", "2"], "refused"), (["divide", "00"], "unknown"), (None, "unknown")]
)
def test_an_accidental_error_is_a_refusal_only_if_the_control_gets_further(dry_run, control, outcome):
    assert dry_run("divide", "0", control_arguments=control)["outcome"] == outcome


def test_errors_of_the_simulation_are_never_refusals(dry_run, tmp_path):
    healthy = {"control_arguments": ["divide", "2"]}
    answers = {
        "made up": dry_run("check_scale", checkpoint(tmp_path, scale=("F32", [1])), **healthy),
        "real GPU": dry_run("use_missing_stream_method", **healthy),
        "network": dry_run("download", **healthy),
    }
    for cause, answer in answers.items():
        assert answer["outcome"] == "unknown"
        assert cause in answer["reason"]


def test_a_missing_extra_is_named(dry_run):
    answer = dry_run("need_extra")
    assert (answer["outcome"], answer["error"]["missing_module"]) == ("refused", "an_absent_extra")


@pytest.mark.parametrize(
    ("source", "outcome"),
    [
        ("raise ValueError('made for another release')", "refused"),
        ("import sys\nassert 'kernels_probe.simulation.cuda' not in sys.modules", "unknown"),
    ],
)
def test_a_broken_import_is_a_refusal_only_if_it_also_breaks_without_the_simulation(tmp_path, source, outcome):
    (tmp_path / "brittle.py").write_text(source)
    with DryRuns(tmp_path, {"PYTHONPATH": str(tmp_path), "TOY_IMPORTS": "brittle"}) as dry_run:
        answer = dry_run("parse", gpus=[])
    assert (answer["outcome"], answer["stage"], answer["error"]["missing_module"]) == (outcome, "imports", "brittle")


def test_a_patch_that_does_not_apply_cannot_tell(tmp_path):
    with DryRuns(tmp_path, {"TOY_PRIVATE_NAME": "json:renamed"}) as dry_run:
        answer = dry_run("parse", gpus=[])
    assert answer["outcome"] == "unknown"
    assert "json:renamed" in answer["reason"]


def test_a_drivers_import_of_a_module_that_has_moved_cannot_tell(tmp_path):
    with DryRuns(tmp_path, {"TOY_IMPORTS": "json.moved"}) as dry_run:
        assert dry_run("parse", gpus=[])["outcome"] == "unknown"


def test_a_crash_or_a_hang_cannot_tell_and_the_next_job_runs(dry_run):
    crashed, hung = dry_run("crash", "model"), dry_run("hang", patience=1)
    assert (crashed["outcome"], hung["outcome"]) == ("unknown", "unknown")
    assert "crashed" in crashed["reason"]
    assert "no progress" in hung["reason"]
    assert dry_run("parse")["outcome"] == "starts"


def test_a_run_that_cannot_finish_says_how_far_it_got(dry_run):
    assert dry_run("crash", "cache")["reason"].endswith("It had got as far as sizing the cache.")


def test_a_layer_whose_kernel_needs_a_gpu_is_passed_over(dry_run):
    answer = dry_run("forward_pass", "a kernel")
    assert answer["outcome"] == "starts"
    assert "Kernel was passed over" in answer["gaps"][0] and answer["gaps"][1] == "(64, 1024)"


@pytest.mark.parametrize(("fault", "outcome"), [("real shapes", "refused"), ("after a guess", "unknown")])
def test_a_forward_pass_refuses_only_on_shapes_that_are_real(dry_run, fault, outcome):
    assert dry_run("forward_pass", fault)["outcome"] == outcome


@pytest.mark.parametrize(("mib", "said"), [(1024, "0 3072 4096"), (5000, "2 4096 4096")])
def test_memory_from_the_driver_counts_against_the_gpu(dry_run, mib, said):
    assert dry_run("map_memory", mib)["gaps"] == [said]


@pytest.mark.parametrize(("strictness", "loaded"), [("lenient", "10"), ("strict", "128")])
def test_most_experts_are_passed_over_unless_that_is_refused(dry_run, tmp_path, strictness, loaded):
    file = checkpoint(tmp_path, **{f"mlp.experts.{number}.weight": MATRIX for number in range(128)})
    answer = dry_run("load_experts", file, strictness)
    assert (answer["outcome"], answer["gaps"]) == ("starts", [loaded])


def test_a_later_pipeline_stage_reports_its_figures_and_its_refusal(dry_run):
    healthy, faulty = dry_run("two_stages"), dry_run("two_stages", "fault")
    assert (healthy["outcome"], faulty["outcome"]) == ("starts", "refused")
    assert [rank["weights_bytes"] for rank in faulty["ranks"]] == [1, 2]


def test_model_code_runs_only_when_it_is_trusted(dry_run, tmp_path):
    (tmp_path / "modeling.py").write_text("print('the model code ran')\nclass Model: ...\n")
    assert dry_run("run_model_code", tmp_path)["outcome"] == "unknown"
    assert "the model code ran" not in dry_run.child.log
    assert dry_run("run_model_code", tmp_path, trust_remote_code=True)["outcome"] == "starts"


def test_a_port_in_use_and_a_socket_file_are_left_alone(dry_run, listener, tmp_path):
    assert dry_run("listen", listener.getsockname()[1], tmp_path / "server.sock")["outcome"] == "starts"
    assert not (tmp_path / "server.sock").exists()


def test_a_socket_file_needs_its_folder(dry_run, tmp_path):
    assert dry_run("listen", 8000, tmp_path / "absent/server.sock")["error"]["type"] == "FileNotFoundError"


def test_the_home_folder_is_in_the_scratch_folder(dry_run):
    assert Path(dry_run("write_cache")["gaps"][0]).is_relative_to(dry_run.scratch)


def test_every_process_dies_with_the_doctor(tmp_path):
    with DryRuns(tmp_path) as dry_run:
        dry_run.send("hang", gpus=[])
        next(event for event in dry_run.child.events(60) if event.get("text") == "building the model")
        family = psutil.Process(dry_run.child._process.pid).children(recursive=True)
        dry_run.child._process.stdin.close()
        time.sleep(1)
        assert len(family) == 2
        assert not [each for each in family if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]


ISOLATED = """
import os, subprocess, sys
from pathlib import Path
from kernels_probe.simulation import isolation
from tests.support import container

situation, scratch, script = sys.argv[1:]
if "unprivileged" in situation and os.geteuid() == 0:
    os.setuid(65534)
if "container" in situation:
    container.forbid("unshare")
if situation != "not isolated":
    isolation.isolate(Path(scratch))
sys.exit(10 + subprocess.run(["bash", "-c", script], cwd="/").returncode)
"""


def succeeds(situation, script):
    """Runs the script in a program that an isolated process starts, where no patch of Python's can help."""
    with tempfile.TemporaryDirectory() as scratch:
        os.chmod(scratch, 0o777)
        done = subprocess.run([sys.executable, "-c", ISOLATED, situation, scratch, script], cwd=ROOT)
    assert done.returncode >= 10
    return done.returncode == 10


@pytest.mark.parametrize("situation", ["not isolated", "as is", "unprivileged", "unprivileged in a container"])
@pytest.mark.parametrize("protocol", ["tcp", "udp"])
def test_no_descendant_reaches_the_network(situation, protocol):
    with socket.socket(type=socket.SOCK_STREAM if protocol == "tcp" else socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        if protocol == "tcp":
            server.listen()
        reached = succeeds(situation, f"echo > /dev/{protocol}/127.0.0.1/{server.getsockname()[1]}")
    assert reached == (situation == "not isolated")


@pytest.mark.parametrize("situation", ["not isolated", "as is"])
def test_no_descendant_reaches_a_services_socket(situation):
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as service:
        service.bind(f"{folder}/service")
        service.listen()
        connect = f"import socket; socket.socket(socket.AF_UNIX).connect('{folder}/service')"
        assert succeeds(situation, f'{sys.executable} -c "{connect}"') == (situation == "not isolated")


def test_nothing_is_written_outside_the_scratch_folder(tmp_path):
    has_landlock = "from kernels_probe.simulation.confinement import write_only_in; assert write_only_in([])"
    if subprocess.run([sys.executable, "-c", has_landlock], cwd=ROOT).returncode:
        pytest.skip("this kernel has no Landlock")
    assert succeeds("as is", "touch $HOME/cache")
    assert not succeeds("as is", f"touch {tmp_path}/stray")


def test_without_isolation_the_engine_is_not_started(tmp_path):
    launcher = (
        f"import runpy, sys; runpy.run_path('{ROOT}/tests/support/container.py')['forbid']('unshare', 'prctl');"
        "runpy.run_path(sys.argv[1], run_name='__main__')"
    )
    with DryRuns(tmp_path, {"TOY_IMPORTS": "an_absent_extra"}, launcher=["-c", launcher]) as dry_run:
        answer = dry_run("parse")
    assert (answer["outcome"], answer["error"]) == ("unknown", None)
    assert "not started" in answer["reason"]
