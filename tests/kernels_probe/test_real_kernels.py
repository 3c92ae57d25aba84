"""Real engines' Triton attention, in Triton's interpreter on the CPU. `make test-engines` installs them."""

import os

import pytest
from msgspec.structs import replace

from doctor.facts.plan import Attention
from doctor.progress import Progress
from doctor.runners.kernels.probes import probes_for
from doctor.runners.worker import Worker
from tests.engines.test_real_engines import INSTALLED
from tests.support.deploys import engine_stack, facts_of, machine
from tests.support.engine_cases import RELEASES

pytestmark = pytest.mark.engines


@pytest.mark.parametrize("release", RELEASES)
def test_the_probe_calls_the_engines_own_kernel_rightly(release, tiny, tmp_path):
    python, (engine, version) = INSTALLED / release / "bin" / "python", release.split("-")
    if not python.exists():
        pytest.skip(f"{release} is not installed: `make test-engines` installs it")
    facts = facts_of(machine("T4"), tiny, engine_stack(engine, version), engine=engine)
    facts = replace(facts, plan=replace(facts.plan, attention=Attention("triton")))
    (probe,) = (each for each in probes_for(facts) if each.name == "triton")
    job = {"kind": probe.kind, "device": "cpu", "dtype": "float16", "head_dim": 80, **probe.options}
    env = {**os.environ, "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "HOME": str(tmp_path)}
    with Worker(str(python), env, Progress()) as worker:
        result = worker.probe(probe.name, probe.owner, job, 300)
    assert (result.healthy, result.skipped) == (True, None), result
