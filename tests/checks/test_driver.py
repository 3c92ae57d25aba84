"""What gpu.driver may conclude, and from what."""

import pytest

import doctor
from doctor.machines.local import ask_driver, observe_machine
from doctor.target import Target
from tests.support.deploys import engine_stack, judge, judged
from tests.support.driver import A10G
from tests.support.environments import cuda_python

NVML_UNKNOWN = 999


@pytest.fixture
def observe(standin_driver, tmp_path):
    def run(**settings):
        target = Target(tmp_path, standin_driver([A10G], **settings), Target.here().platform)
        with ask_driver(target) as query:
            return observe_machine(query, target)

    return run


def test_there_is_no_tick_where_nothing_was_compared(tmp_path):
    unknown = doctor.check(gpu="L4", driver="580", engine="vllm")
    known = doctor.check(gpu="L4", driver="570", python=cuda_python(tmp_path))
    assert [judged(each).statuses("gpu.driver") for each in (unknown, known)] == [{"skip"}, {"pass"}]


@pytest.mark.parametrize(("card", "old", "new"), [("B200", "535", "570"), ("GB10", "570", "580"), ("L4", "470", "535")])
def test_a_named_driver_must_know_the_card(card, old, new):
    causes = [doctor.check(gpu=card, driver=driver, engine="vllm").root_cause for driver in (old, new)]
    assert causes == ["gpu.driver", None]


@pytest.mark.parametrize(
    ("engine", "version", "status"),
    [("vllm", "0.35.0", "fail"), ("vllm", "0.6.0", "warn"), ("sglang", "1.0.1", "warn")],
)
def test_an_engine_that_finds_gpus_by_nvml_fails_without_it(observe, engine, version, status):
    software = engine_stack(engine, version)
    assert judge(observe(nvml_init=NVML_UNKNOWN), None, software, engine=engine).statuses("gpu.driver") == {status}
    assert judge(observe(), None, software, engine=engine).statuses("gpu.driver") == {"pass"}


def test_a_jetson_needs_no_nvml(observe, tmp_path):
    (tmp_path / "sys/class/tegra-firmware").mkdir(parents=True)
    result = judge(observe(nvml_init=NVML_UNKNOWN), None, engine_stack("vllm", "0.35.0"), engine="vllm")
    assert result.statuses("gpu.driver") == {"warn"}


@pytest.mark.parametrize("is_bare", [0, 1])
def test_a_gpu_is_listed_once_whether_or_not_its_uuid_has_a_prefix(observe, is_bare):
    assert [(gpu.index, gpu.ordinal) for gpu in observe(bare_uuid=is_bare).gpus] == [(0, 0)]
