"""Dry runs of real vLLM and SGLang, which `make test-engines` installs. It rewrites tests/recordings."""

import json
import os
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from doctor.engines.installed import observe_software
from doctor.facts import Request
from doctor.progress import Progress
from doctor.runners.dry_run import runner
from doctor.target import Target
from tests.support import engine_cases
from tests.support.deploys import cli_report
from tests.support.engine_cases import RECORDINGS, RELEASES, assert_holds, cases_of, facts_for, with_answer
from tests.support.startable import Shelf

pytestmark = pytest.mark.engines

INSTALLED = Path(os.environ.get("ENGINES", ".engines")).absolute()
# packaging/engines.sh may have installed another release of the kernels than SGLang pins.
TARGET = Target.here().with_variables({"SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1"})


class RealEngine:
    """Keeps one child for each set of cards, since an engine looks at its GPU while it is imported."""

    def __init__(self, release, shelf):
        self.release, self.shelf, self.answers, self.runners = release, shelf, {}, {}
        request = Request(engine=release.partition("-")[0], python=str(INSTALLED / release / "bin" / "python"))
        self.software = observe_software(request, Target.here())

    def ask(self, case, monkeypatch):
        def keep(answer, terms):
            self.answers[case.name] = {key: value for key, value in answer.items() if key != "event"}
            return engine_cases.read_answer(answer, terms)

        monkeypatch.setattr(runner, "read_answer", keep)
        facts = facts_for(self.release, case, self.shelf, self.software)
        run = self.runners.setdefault(case.cards[0], runner.DryRunner(TARGET, Progress())).ask(facts)
        assert case.name in self.answers, run.reason
        return with_answer(facts, self.answers[case.name])

    def close(self):
        for each in self.runners.values():
            each.close()
        if len(self.answers) == len(cases_of(self.release)):
            lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(answer)}" for name, answer in self.answers.items())
            lines = lines.replace(str(self.shelf.folder), "/models").replace(str(INSTALLED), "/engines")
            (RECORDINGS / f"{self.release}.json").write_text(f"{{\n{lines}\n}}\n")


@pytest.fixture(scope="module")
def engine_of(tmp_path_factory):
    """Keeps one release at a time, which is enough because the cases come in their order."""
    shelf, running = Shelf(tmp_path_factory.mktemp("models")), []

    def engine(release):
        if running and running[0].release != release:
            running.pop().close()
        if not running:
            running.append(RealEngine(release, shelf))
        return running[0]

    yield engine
    for each in running:
        each.close()


@pytest.mark.parametrize(
    ("release", "case"),
    [pytest.param(release, case, id=f"{release}-{case.name}") for release in RELEASES for case in cases_of(release)],
)
def test_the_engine_answers_as_it_is_known_to(engine_of, release, case, monkeypatch):
    assert_holds(case, engine_of(release).ask(case, monkeypatch))


@pytest.mark.parametrize(
    ("by_path", "variables", "cause"),
    [
        (False, {}, None),
        (False, {"HF_HUB_OFFLINE": "1"}, None),
        (True, {}, None),
        (True, {"HF_HUB_CACHE": "/absent"}, "model.files"),  # its links leave the folder, and for no cache of vLLM's
    ],
)
def test_an_embedder_starts_from_the_hubs_cache(by_path, variables, cause):
    repo = "sentence-transformers/all-MiniLM-L6-v2"
    snapshot = snapshot_download(repo, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    asking = ("--depth", "dry-run", "--gpu", "L4", "--python", INSTALLED / "vllm-0.36.0" / "bin" / "python")
    code, report = cli_report(*asking, "--", "vllm", "serve", snapshot if by_path else repo, env=variables)
    assert (code, report["root_cause"]) == (1 if cause else 0, cause)
