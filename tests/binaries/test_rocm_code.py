"""The reader of AMD's code objects, and the check that compares them with the card."""

import contextlib
import glob
import importlib.util
import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from doctor.binaries.elf import Elf, MalformedElf
from doctor.binaries.offload import hip_code
from doctor.facts.library import GpuCode, Library
from tests.support.compiled import SUFFIX, library, scanned
from tests.support.deploys import judge
from tests.support.rocm import (
    bundle,
    compressed,
    hip_library,
    kernel_files,
    observed,
    rocm_stack,
    with_section,
    write_files,
)

BITSANDBYTES = Path(importlib.util.find_spec("bitsandbytes").origin).parent
BUILDS = sorted(BITSANDBYTES.glob("libbitsandbytes_rocm*.so"))
OBJDUMP = max(glob.glob("/usr/lib/llvm-2[2-9]/bin/llvm-objdump"), default=None)


def code_in(path):
    with contextlib.closing(Elf(str(path))) as elf:
        return hip_code(elf)


def holding(*units):
    code = tuple(GpuCode(tuple(targets.split()), count) for targets, count in units)
    return replace(rocm_stack(), libraries=(Library(name="torch/_C.so", path="/t/_C.so", is_root=True, hip_code=code),))


@pytest.mark.parametrize("path", BUILDS, ids=lambda path: path.stem)
def test_bitsandbytes_real_builds_hold_code_for_instinct_and_radeon(path):
    targets = {target for code in code_in(path) for target in code.targets}
    assert {"gfx90a", "gfx942", "gfx1100"} <= targets
    assert all(re.fullmatch(r"gfx[\da-f]{3,4}", target) for target in targets)


@pytest.mark.skipif(OBJDUMP is None, reason="needs llvm-objdump 22 or newer")
@pytest.mark.parametrize("path", BUILDS, ids=lambda path: path.stem)
def test_targets_agree_with_llvm_objdump(path, tmp_path):
    copy = shutil.copy(path, tmp_path)  # the tool writes each code object beside it
    listing = subprocess.check_output([OBJDUMP, "--offloading", copy], text=True)
    expected = Counter(re.findall(r"amdhsa--(\S+)", listing))
    assert Counter(target for code in code_in(path) for target in code.targets * code.units) == expected


@pytest.mark.parametrize("form", [None, (1, 0), (1, 1), (2, 0), (2, 1), (3, 0), (3, 1)])
def test_each_form_of_bundle_is_read(tmp_path, form):
    plain = [bundle("gfx942", "gfx90a:xnack-")] * 2 + [bundle("gfx11-generic", "amdgcnspirv")]
    path = hip_library(tmp_path / "lib.so", *(compressed(each, *form) if form else each for each in plain))
    assert code_in(path) == (GpuCode(("gfx90a:xnack-", "gfx942"), 2), GpuCode(("amdgcnspirv", "gfx11-generic"), 1))


@pytest.mark.parametrize(
    "damaged",
    [
        b"something else entirely, and long enough for a header",
        bundle("gfx942")[:24] + b"\xff" * 200,
        bundle("gfx942")[:200],
        b"CCOB\x09\0\1\0" + b"\1" * 64,
        b"CCOB\2\0\1\0" + b"\0" * 64,
        compressed(bundle("gfx942"), 3, 1)[:34] + b"\xff" * 200,
        compressed(bundle("gfx942"), 2, 0)[:26] + b"\xff" * 200,
    ],
    ids=range(7),
)
def test_a_damaged_bundle_is_reported(tmp_path, damaged):
    with pytest.raises(MalformedElf):
        code_in(hip_library(tmp_path / "lib.so", damaged))


@pytest.mark.parametrize(
    ("card", "built", "variables", "status"),
    [
        ("gfx942", "gfx90a gfx942", {}, "pass"),
        ("gfx950", "gfx90a gfx942", {}, "fail"),
        ("gfx950", "gfx9-4-generic", {}, "pass"),
        ("gfx1151", "gfx11-generic", {}, "pass"),
        ("gfx1201", "gfx11-generic", {}, "fail"),
        ("gfx1201", "gfx942 amdgcnspirv", {}, "pass"),
        ("gfx90a", "gfx90a:sramecc+:xnack-", {}, "pass"),
        ("gfx90a", "gfx90a:sramecc-", {}, "fail"),
        ("gfx90a", "gfx90a:xnack-", {"HSA_XNACK": "1"}, "fail"),
        ("gfx90a", "gfx90a:xnack+", {}, "warn"),
        ("gfx90a", "gfx90a:xnack+ gfx90a:xnack-", {}, "pass"),
        ("gfx1031", "gfx1030", {}, "fail"),
        ("gfx1031", "gfx1030", {"HSA_OVERRIDE_GFX_VERSION": "10.3.0"}, "pass"),
        ("gfx1031", "gfx1030", {"HSA_OVERRIDE_GFX_VERSION_1": "10.3.0"}, "pass"),
        ("gfx1031", "gfx1030", {"HSA_OVERRIDE_GFX_VERSION_2": "10.3.0"}, "fail"),
        ("gfx1100", "gfx1100", {"HSA_OVERRIDE_GFX_VERSION": "11.0.2"}, "fail"),
    ],
)
def test_which_code_runs_where(tmp_path, card, built, variables, status):
    result = judge(observed(tmp_path, kernel_files(card), variables), None, holding((built, 3)))
    assert result.statuses("gpu.kernels") == {status}


@pytest.mark.parametrize(
    ("units", "status"),
    [([("gfx942 gfx1100", 1), ("gfx942", 9)], "pass"), ([("gfx1100", 1), ("gfx90a gfx942", 9)], "warn")],
)
def test_a_thin_share_is_suspect_unless_it_is_the_general_kernels(tmp_path, units, status):
    assert judge(observed(tmp_path, kernel_files("gfx1100")), None, holding(*units)).statuses("gpu.kernels") == {status}


def test_the_real_bitsandbytes_build_is_judged_against_the_card(tmp_path, llama_8b):
    software = replace(scanned(tmp_path, base=rocm_stack(), bitsandbytes=BITSANDBYTES), toolchain=None)
    for card, status in (("gfx942", "pass"), ("gfx900", "fail")):
        result = judge(observed(tmp_path / card, kernel_files(card)), llama_8b, software, quantize="nf4")
        assert result.statuses("gpu.kernels") == {status}
        assert "libbitsandbytes_rocm71" in result.text("gpu.kernels")


def torch_with_rocblas(site, files, env=None):
    """A torch whose rocBLAS is in ROCm's own wheel, which no path leads to."""
    folder = site / "_rocm_sdk_libraries/lib"
    rocblas = library(folder / "librocblas.so.5")
    hip_library(site / f"torch/_C{SUFFIX}", bundle("gfx942", "gfx1010", "gfx1030"), flags=[rocblas])
    write_files(folder, dict.fromkeys(files, ""))
    return scanned(site, env, base=rocm_stack(), torch=site / "torch")


@pytest.mark.parametrize(
    ("file", "status"),
    [
        ("rocblas/library/TensileLibrary_lazy_gfx1010.dat", "pass"),
        ("rocblas/library/gfx1010/TensileLibrary.dat", "pass"),
        ("rocblas/library/TensileLibrary_Type_HH_fallback_gfx1010.hsaco", "fail"),
    ],
)
def test_rocblas_needs_an_index_for_the_card(tmp_path, file, status):
    software = torch_with_rocblas(tmp_path, ["rocblas/library/TensileLibrary_lazy_gfx942.dat", file])
    result = judge(observed(tmp_path, kernel_files("gfx1010")), None, software)
    assert (result.statuses("binary.links"), result.statuses("gpu.kernels")) == ({"pass"}, {status})


def test_rocblas_follows_its_variable(tmp_path):
    env = {"ROCBLAS_TENSILE_LIBPATH": str(tmp_path / "nowhere")}
    software = torch_with_rocblas(tmp_path, ["rocblas/library/TensileLibrary_lazy_gfx942.dat"], env)
    assert "nowhere has them for no target" in judge(observed(tmp_path, kernel_files("gfx942")), None, software).text(
        "gpu.kernels"
    )


@pytest.mark.parametrize(("pack", "status"), [("gfx1100", "pass"), ("gfx110X", "pass"), ("gfx1201", "warn")])
def test_code_that_was_moved_to_packs_is_looked_for_there(tmp_path, pack, status):
    path = hip_library(tmp_path / f"torch/_C{SUFFIX}", b"what is left of the section")
    reference = {"kernel_name": "_C", "kpack_search_paths": [".kpack/torch_@GFXARCH@.kpack"]}
    with_section(path, ".rocm_kpack_ref", msgspec.msgpack.encode(reference))
    write_files(tmp_path, {f"torch/.kpack/torch_{pack}.kpack": ""})
    software = scanned(tmp_path, base=rocm_stack(), torch=tmp_path / "torch")
    assert judge(observed(tmp_path, kernel_files("gfx1100")), None, software).statuses("gpu.kernels") == {status}
