"""Dry runs of real vLLM and SGLang, which `make test-engines` installs. It rewrites tests/recordings."""

import pytest
from huggingface_hub import snapshot_download

from tests.support.deploys import cli_report
from tests.support.engine_cases import RELEASES, assert_holds, cases_of
from tests.support.real_engine import INSTALLED, RealEngine
from tests.support.startable import Shelf

pytestmark = pytest.mark.engines


@pytest.fixture(scope="module")
def engine_of(tmp_path_factory):
    """Keeps one release at a time, which is enough because the cases come in their order."""
    shelf, running = Shelf(tmp_path_factory.mktemp("models")), []

    def finish():
        running[0].close()
        running.pop().record()

    def engine(release):
        if running and running[0].release != release:
            finish()
        if not running:
            running.append(RealEngine(release, shelf))
        return running[0]

    yield engine
    if running:
        finish()


@pytest.mark.parametrize(
    ("release", "case"),
    [pytest.param(release, case, id=f"{release}-{case.name}") for release in RELEASES for case in cases_of(release)],
)
def test_the_engine_answers_as_it_is_known_to(engine_of, release, case):
    assert_holds(case, engine_of(release).ask(case))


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
