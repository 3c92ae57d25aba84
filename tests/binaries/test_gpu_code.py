import contextlib
import re
import subprocess
import sysconfig
from collections import Counter
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from checks.gpu.code import runs_on
from doctor.binaries.elf import Elf
from doctor.binaries.fatbin import gpu_code
from doctor.facts.library import GpuCode, Library
from doctor.facts.stack import Stack
from tests.support.deploys import DRIVER, judge, machine, stack

SITE = Path(sysconfig.get_path("platlib"))


@pytest.mark.parametrize("build", ["118", "128", "130"])
def test_targets_agree_with_cuobjdump(build):
    path, cuobjdump = SITE / f"bitsandbytes/libbitsandbytes_cuda{build}.so", next(SITE.glob("nvidia/*/bin/cuobjdump"))
    expected = Counter()
    for option, prefix in (("-lelf", "sm"), ("-lptx", "compute")):
        listing = subprocess.run([cuobjdump, option, path], capture_output=True, text=True).stdout
        expected.update(f"{prefix}_{target}" for target in re.findall(r"\.sm_(\d+a?)\.", listing))
    with contextlib.closing(Elf(str(path))) as elf:
        found = Counter(target for code in gpu_code(elf) for target in code.targets * code.units)
    assert found == expected
    assert len(found) > 4


@pytest.mark.parametrize(
    ("target", "runs", "does_not"),
    [
        ("sm_86", [(8, 6), (8, 9)], [(8, 0), (9, 0)]),
        ("sm_100", [(10, 3)], [(12, 0)]),
        ("compute_80", [(8, 0), (12, 0)], [(7, 5)]),
        ("sm_90a", [(9, 0)], [(10, 0)]),
        ("compute_100a", [(10, 0)], [(10, 3), (12, 0)]),
        ("compute_103f", [(10, 3), (10, 7)], [(10, 0), (12, 0)]),
    ],
)
def test_which_code_runs_where(target, runs, does_not):
    assert all(runs_on(target, capability) for capability in runs)
    assert not any(runs_on(target, capability) for capability in does_not)


def torch_with(*code):
    return stack(libraries=(Library(name="torch/_C.so", path="/t/_C.so", is_root=True, gpu_code=code),))


@pytest.mark.parametrize(
    ("code", "card", "driver", "check", "status", "words"),
    [
        ([GpuCode(("sm_80", "sm_86"), 9)], "L4", (12, 8), "gpu.kernels", "pass", "all kernels"),
        ([GpuCode(("sm_80", "sm_90"), 9)], "5090", (12, 8), "gpu.kernels", "fail", "no code for 5090 (sm_120)"),
        ([GpuCode(("sm_80", "compute_80"), 9, (8, 7))], "H100", (12, 8), "gpu.kernels", "pass", "as PTX"),
        ([GpuCode(("sm_80", "compute_80"), 9, (8, 7))], "H100", (12, 6), "gpu.driver", "fail", "PTX from CUDA 12.8"),
        ([GpuCode(("sm_80", "compute_80"), 9, (8, 7))], "A100", (12, 2), "gpu.kernels", "pass", "all kernels"),
        ([GpuCode(("sm_75",), 6), GpuCode(("sm_90a",), 4)], "T4", (12, 8), "gpu.kernels", "pass", "6 of 10"),
        ([GpuCode(("sm_75",), 1), GpuCode(("sm_80",), 9)], "T4", (12, 8), "gpu.kernels", "warn", "1 of 10"),
    ],
)
def test_coverage(code, card, driver, check, status, words):
    result = judge(machine(card, nvidia=replace(DRIVER, cuda=driver)), software=torch_with(*code))
    assert status in result.statuses(check)
    assert result.verdict == status
    assert words in result.text(check)


def test_scan_results_survive_serialisation():
    assert msgspec.json.decode(msgspec.json.encode(stack()), type=Stack) == stack()
