"""Commands that are known to start or to be refused, put to every release that is installed under ENGINES."""

import collections
import os
import tempfile
from pathlib import Path

from tests.support.engine_cases import SGLANG, VLLM
from tests.support.real_engine import INSTALLED, RealEngine
from tests.support.startable import Shelf

# Their fate depends on what a release installs or on flags that it may not have.
NOT_OF_EVERY_RELEASE = ("no-ray", "two-machines", "no-flash-attention-3")


def main():
    releases = sorted(folder.name for folder in INSTALLED.glob(os.environ.get("RELEASES", "*-*")) if folder.is_dir())
    with tempfile.TemporaryDirectory() as folder:
        shelf = Shelf(Path(folder))
        for release in releases:
            print(release, dict(score(RealEngine(release, shelf))), flush=True)


def score(engine):
    results = collections.Counter()
    for case in VLLM if engine.release.startswith("vllm") else SGLANG:
        if case.name not in NOT_OF_EVERY_RELEASE:
            run = engine.ask(case).dry_run
            result = result_of(case, run)
            results[result] += 1
            if result not in ("replies", "refused rightly"):
                print(f"  {case.name}: {result}. {run.reason or (run.failure.evidence if run.failure else run.gaps)}")
    engine.close()
    return results


def result_of(case, run):
    if run.outcome == "unknown":
        return "cannot tell"
    if run.failure or run.unloaded_weights:
        return "refused rightly" if case.cause and case.words in repr(run) else "refused otherwise"
    return "missed" if case.cause else "replies" if run.replied else "starts"
