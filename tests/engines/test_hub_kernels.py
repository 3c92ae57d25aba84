"""The kernels that transformers fetches from the Hub for a GPU: statically, in a dry run, and in a real load."""

import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

import doctor
from doctor.engines.installed import observe_python
from doctor.facts.stack import InstalledEngine, Toolchain
from doctor.pipeline.checking import with_plan
from doctor.progress import Progress
from doctor.runners.dry_run.runner import DryRunner
from doctor.runners.kernels.probes import probes_for
from doctor.runners.worker import Worker
from doctor.software.installed.transformers_kernels import kernel_table
from doctor.software.installed.transformers_source import implementation
from doctor.target import Target
from tests.runners.test_probes import rehearsed
from tests.support.deploys import facts_of, judge, judge_facts, machine, own_stack, stack
from tests.support.faults import python_patching

FOR_LLAMA = ["activation@v2", "liger-kernels@v4", "rotary@v2"]
OFFLINE = {"HF_HUB_OFFLINE": "1"}
NO_COMPILER = Toolchain(libcuda_in_ld_cache=True)


def package():
    return Path(own_stack().modules["transformers"])


def target_with(tmp_path, cached=(), **env):
    for each in cached:
        name, _, version = each.partition("@")
        refs = tmp_path / "cache" / f"kernels--kernels-community--{name}" / "refs"
        refs.mkdir(parents=True)
        (refs / version).write_text("a" * 40)
    return Target.here().with_variables({"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": None, **env})


def stack_of(target):
    seen = observe_python(sys.executable, target)
    return stack(env=seen.env, kernel_cache=seen.kernel_cache)


@pytest.mark.live
@pytest.mark.parametrize("device", ["cuda", "rocm"])
def test_the_table_that_is_read_is_the_one_that_transformers_builds(device):
    from transformers.integrations.hub_kernels import get_kernel_mapping_transformers

    real = {}
    for layer, devices in get_kernel_mapping_transformers().items():
        if found := devices.get(device):
            repository = next(iter(found.values())) if isinstance(found, dict) else found
            real[layer] = [f"{repository._repo_id}@v{repository._version}"]
    table = kernel_table(package())
    assert len(real) > 20
    assert {layer: [each.version for each in table[layer] if device in each.devices] for layer in real} == real


@pytest.mark.parametrize(
    ("cached", "env", "lacking"),
    [
        ([], OFFLINE, FOR_LLAMA),
        ([], {"TRANSFORMERS_OFFLINE": "true"}, FOR_LLAMA),
        (["activation@v2", "liger-kernels@v3", "rotary@v2"], OFFLINE, ["liger-kernels@v4"]),
        (FOR_LLAMA, OFFLINE, []),
        (FOR_LLAMA[:2], OFFLINE | {"LOCAL_KERNELS": "kernels-community/rotary=/opt/rotary"}, []),
        ([], OFFLINE | {"USE_HUB_KERNELS": "0"}, []),
        ([], {}, []),
    ],
)
def test_offline_the_kernels_must_be_cached(tiny, tmp_path, cached, env, lacking):
    result = judge(machine("A10G"), tiny, stack_of(target_with(tmp_path, cached, **env)))
    assert result.statuses("engine.packages") == {"fail" if lacking else "pass"}
    assert [each for each in FOR_LLAMA if each in result.text("engine.packages")] == lacking


def test_the_cpu_needs_none(tiny, tmp_path):
    result = judge(machine(), tiny, stack_of(target_with(tmp_path, **OFFLINE)), device="cpu")
    assert result.statuses("engine.packages") == {"pass"}


def test_nor_does_a_model_that_is_moved_to_the_gpu_after_its_load(tiny, tmp_path):
    software = replace(
        stack_of(target_with(tmp_path, **OFFLINE)), packages=stack(packages={"accelerate": None}).packages
    )
    assert judge(machine("A10G"), tiny, software).statuses("engine.packages") == {"pass"}


def test_online_the_report_says_that_every_start_needs_the_hub(tiny, tmp_path):
    plan = facts_of(machine("A10G"), tiny, stack_of(target_with(tmp_path, FOR_LLAMA))).plan
    assert "kernels-community/rotary@v2 at every start" in " ".join(plan.not_checked)


@pytest.mark.parametrize(("prefix", "status"), [("", "pass"), ("HF_HUB_OFFLINE=1", "warn")])
def test_this_machines_cache_and_variables_say_nothing_of_another(tiny, tmp_path, prefix, status):
    software, command = stack_of(target_with(tmp_path, **OFFLINE)), f"{prefix} transformers serve {tiny}"
    result = judge(machine("A10G", origin="snapshot"), None, software, command=command)
    assert result.statuses("engine.packages") == {status}


@pytest.mark.parametrize(
    ("kernels", "env", "release", "status"),
    [
        ("0.14.1", {}, "5.27.1", "fail"),
        (None, {}, "5.27.1", "fail"),
        ("0.19.3", {}, "5.27.1", "pass"),
        ("0.14.1", {"USE_HUB_KERNELS": "0"}, "5.27.1", "pass"),
        (None, {}, "5.24.0", "pass"),
    ],
)
def test_any_load_needs_a_matching_kernels_package(tiny, kernels, env, release, status):
    engines = {"transformers": InstalledEngine(version=release)}
    result = judge(machine(), tiny, stack(packages={"kernels": kernels}, env=env, engines=engines), device="cpu")
    assert result.statuses("engine.packages") == {status}


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_the_hubs_norm_needs_a_compiler(tiny, quantize):
    result = judge(machine("A10G"), tiny, stack(toolchain=NO_COMPILER, env={}), quantize=quantize)
    assert result.statuses("triton.toolchain") == {"fail"}
    assert "liger-kernels" in result.text("triton.toolchain")
    assert "compiled.add" in [probe.kind for probe in probes_for(result.facts)]
    without = stack(toolchain=NO_COMPILER, env={"USE_HUB_KERNELS": "0"})
    assert "fail" not in judge(machine("A10G"), tiny, without, quantize=quantize).statuses("triton.toolchain")


@pytest.mark.parametrize(
    ("triton", "env", "fails"),
    [("3.8.0", {}, True), ("3.5.1", {}, False), (None, {}, False), ("3.8.0", {"TORCH_DISABLE_NATIVE_JIT": "1"}, False)],
)
def test_torchs_kernel_for_an_older_rotary_product_needs_a_compiler(tiny, triton, env, fails):
    software = stack(toolchain=NO_COMPILER, packages={"triton": triton}, env={"USE_HUB_KERNELS": "0", **env})
    compiles = own_stack().torch.compiles_outer_products
    software = replace(software, torch=replace(software.torch, compiles_outer_products=compiles))
    facts = facts_of(machine("A10G"), tiny, software)
    assert facts.plan.compiles is None
    model = replace(facts.model, implementation=replace(facts.model.implementation, rotary_outer_product=True))
    result = judge_facts(with_plan(facts.request, replace(facts, model=model)))
    assert ("fail" in result.statuses("triton.toolchain")) == fails


def test_the_older_rotary_product_is_read_from_the_source(tmp_path):
    for name, text in {
        "auto/configuration_auto.py": "CONFIG_MAPPING_NAMES = {'old': 'OldConfig'}",
        "old/modeling_old.py": "freqs = (inv_freq_expanded.float() @ position_ids_expanded.float()).transpose(1, 2)",
    }.items():
        (tmp_path / "models" / name).parent.mkdir(parents=True)
        (tmp_path / "models" / name).write_text(text)
    assert implementation(tmp_path, "old", "old", "").rotary_outer_product


@pytest.mark.live
@pytest.mark.parametrize(
    ("cached", "env", "outcome"),
    [(FOR_LLAMA[::2], OFFLINE, "refused"), (FOR_LLAMA, OFFLINE, "starts"), ([], {}, "starts")],
)
def test_the_dry_run_looks_for_the_kernels_as_the_load_would(tiny, tmp_path, cached, env, outcome):
    target = target_with(tmp_path, cached, **env)
    with DryRunner(target, Progress()) as runner:
        run = runner.ask(facts_of(machine("A10G"), tiny, stack_of(target), depth="dry-run"))
    assert run.outcome == outcome, run
    if outcome == "refused":
        assert (run.failure.cause, run.failure.subject) == ("engine.packages", "kernels-community/liger-kernels")
    else:
        assert "from the Hub" in " ".join(run.gaps)


@pytest.mark.live
def test_the_dry_run_meets_a_kernels_package_that_is_too_old(tiny, tmp_path):
    (tmp_path / "kernels-0.14.1.dist-info").mkdir()
    (tmp_path / "kernels-0.14.1.dist-info" / "METADATA").write_text("Name: kernels\nVersion: 0.14.1\n")
    with DryRunner(target_with(tmp_path, PYTHONPATH=str(tmp_path)), Progress()) as runner:
        run = runner.ask(facts_of(machine(), tiny, device="cpu", depth="dry-run"))
    assert (run.outcome, run.failure.cause) == ("refused", "engine.packages")
    assert "0.19.1" in run.failure.summary


# Everything runs on the CPU, and transformers picks its kernels as if for CUDA.
AS_IF_ON_CUDA = """
import transformers.integrations.hub_kernels as hub_kernels
hub_kernels.get_device_type = lambda *_: "cuda"
torch.cuda.get_device_capability = lambda device: (8, 6)
"""


@pytest.mark.live
@pytest.mark.parametrize("env", [OFFLINE, {}, OFFLINE | {"USE_HUB_KERNELS": "0"}])
def test_a_rehearsal_meets_the_real_failure_and_its_fix_works(tmp_path, hub, env):
    hub.close()
    env = env | {"HF_ENDPOINT": hub.url}
    python = python_patching(tmp_path / "python", AS_IF_ON_CUDA)
    with Worker(str(python), target_with(tmp_path, **env).env, Progress()) as worker:
        outcome = rehearsed(worker, "llama", quantize=None)
    if "USE_HUB_KERNELS" in env:
        assert (outcome.failure, outcome.values["finite"]) == (None, True)
    else:
        assert outcome.failure.cause == "engine.packages"
        assert outcome.failure.subject.startswith("kernels-community/")
        assert "USE_HUB_KERNELS=0" in outcome.failure.fix.text


@pytest.mark.live
def test_a_hub_kernel_that_gives_nan_is_the_deploys_fault(tiny, tmp_path):
    broken = """
import kernels
class Broken(torch.nn.Module):
    def forward(self, input):
        return input * torch.nan
def load(repository):
    if repository.layer_name != "Silu":
        raise FileNotFoundError
    return Broken
kernels.LayerRepository.load = load
"""
    python = python_patching(tmp_path / "python", AS_IF_ON_CUDA + broken)
    report = doctor.check(tiny, device="cpu", depth="probe", python=python)
    assert (report.verdict, report.facts.probes.rehearsal.finite) == ("fail", False)
