"""Errors of a load that come from the installed packages. Each case has the form of one in a real release."""

import runpy

import pytest

from doctor.diagnosis.refusals import EngineError, failure_of
from doctor.engines.transformers.startup.packages import fault_behind
from kernels_probe import loading
from kernels_probe.simulation.errors import describe


def function_of(package, source, folder):
    (path := folder / f"{package}.py").write_text(source)
    return runpy.run_path(str(path), run_name=f"{package}.module")["call"]


def failure(call, *arguments):
    """Gives the failure that a report would hold, or None if the error is left to be judged as any other."""
    with pytest.raises((NameError, ValueError, ImportError)) as raised:
        call(*arguments)
    fault = fault_behind(raised.value)
    if fault is None:
        return None
    fields = describe(fault)
    return failure_of(EngineError(**fields), "weights", "transformers")


def test_a_name_whose_import_was_skipped_needs_its_package(tmp_path):
    source = "if False:\n    from absent.helpers import empty_weights\ndef call():\n    empty_weights()"
    found = failure(function_of("transformers", source, tmp_path))
    assert (found.cause, found.fix.text) == ("engine.packages", "Install absent.")


def test_a_call_that_accelerate_makes_and_transformers_refuses_is_their_clash(tmp_path):
    refusing = function_of("transformers", "def call():\n    raise ValueError('`.to` is not supported')", tmp_path)
    found = failure(function_of("accelerate", "def call(to):\n    to()", tmp_path), refusing)
    assert found.cause == "engine.packages" and "`.to` is not supported" in found.evidence[0]
    assert failure(refusing) is None


def test_a_release_that_drops_a_setting_is_too_old(monkeypatch):
    class Before4Bits:
        def __init__(self, load_in_8bit=False, **_):
            self.load_in_8bit = load_in_8bit

    monkeypatch.setattr(loading.transformers, "BitsAndBytesConfig", Before4Bits)
    job = {"dtype": "float16", "attention": None, "double_quant": False, "devices": ["cpu"]}
    assert loading.options(job | {"quantize": "int8"})["quantization_config"].load_in_8bit
    found = failure(loading.options, job | {"quantize": "nf4"})
    assert found.cause == "engine.packages" and "has no load_in_4bit" in found.summary
