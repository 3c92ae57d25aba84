"""GitHub shows ten annotations of each level for a step, so the rest are counted in the last."""

import pytest
from msgspec.structs import replace

import doctor
from doctor.facts import Fix, failed, warned
from doctor.report.formats.annotations import annotations


@pytest.mark.parametrize(("errors", "last"), [(10, "::fault 9"), (25, "::16 more errors are in the job's summary")])
def test_no_error_is_dropped_without_a_word(tiny, errors, last):
    findings = [failed(f"fault {number}", fix=Fix("Mend it."), id="gpu.health") for number in range(errors)]
    report = replace(doctor.check(tiny, gpu="L4"), findings=(*findings, warned("doubt", id="gpu.health")))
    lines = list(annotations(report))
    assert [line.split()[0] for line in lines] == ["::error"] * 10 + ["::warning"]
    assert last in lines[9]
