"""What a scheduler's or a service manager's limits leave of a machine."""

import pytest

from doctor.facts import GIB
from doctor.facts.request import Allocation, Launch, Request
from doctor.machines.what_if import what_if_machine
from doctor.pipeline.observing import as_launched


def seen(allocation, **env):
    return as_launched(what_if_machine("8xH100", None), Request(launch=Launch(allocation=allocation, env=env)))


@pytest.mark.parametrize(("gpus", "visible"), [(2, 2), (None, 8), (16, 8), (0, 0)])
def test_a_job_sees_only_the_gpus_that_it_reserved(gpus, visible):
    assert len(seen(Allocation(by="Slurm", gpus=gpus)).visible_gpus("nvidia")) == visible


def test_a_mask_cannot_reach_beyond_the_allocation():
    assert len(seen(Allocation(by="Slurm", gpus=2), CUDA_VISIBLE_DEVICES="0,1,2,3").visible_gpus("nvidia")) == 2


def test_a_memory_limit_is_the_ram_and_says_who_set_it():
    ram = seen(Allocation(by="systemd", memory_bytes=8 * GIB)).ram
    assert (ram.total_bytes, ram.limited_by) == (8 * GIB, "systemd")
