"""The model of `make test-gpu` must go on passing a warm-up, though that target seldom runs."""

import pytest

import doctor
from tests.e2e.test_on_gpu import CONTEXT, SMALL
from tests.support.deploys import judged

pytestmark = pytest.mark.live


def test_it_copies_across_its_context_and_knows_what_is_asked(tmp_path):
    from tests.support import trained

    figures = SMALL | {"context": CONTEXT}
    model = trained.save(tmp_path, trained.grown(trained.train(), figures), figures)
    report = doctor.check(model, device="cpu", dtype="float32", max_total_tokens=CONTEXT)
    assert judged(report).statuses("warmup.output") == {"pass"}, report.findings
    assert report.warmup.knows_facts
    assert [(each.place, each.copies) for each in report.warmup.copying] == [("across", True), ("across-context", True)]
