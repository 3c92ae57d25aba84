"""A real vLLM or SGLang in the folder that ENGINES names, which is asked one case after another."""

import json
import os
from pathlib import Path
from unittest import mock

from doctor.engines.installed import observe_software
from doctor.facts import Request
from doctor.progress import Progress
from doctor.runners.dry_run import runner
from doctor.target import Target
from tests.support import engine_cases
from tests.support.engine_cases import RECORDINGS, cases_of, facts_for, with_answer

INSTALLED = Path(os.environ.get("ENGINES", ".engines")).absolute()
# packaging/engines.sh may have installed another release of the kernels than SGLang pins.
TARGET = Target.here().with_variables({"SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1"})


class RealEngine:
    """Keeps one child for each kind of card, since an engine looks at its GPU while it is imported."""

    def __init__(self, release, shelf):
        self.release, self.shelf, self.answers, self.runners = release, shelf, {}, {}
        request = Request(engine=release.partition("-")[0], python=str(INSTALLED / release / "bin" / "python"))
        self.software = observe_software(request, Target.here())

    def ask(self, case):
        def keep(answer, key):
            self.answers[case.name] = {name: value for name, value in answer.items() if name != "event"}
            return engine_cases.read_answer(answer, key)

        facts = facts_for(self.release, case, self.shelf, self.software)
        with mock.patch.object(runner, "read_answer", keep):
            run = self.runners.setdefault(repr(case.cards[0]), runner.DryRunner(TARGET, Progress())).ask(facts)
        return with_answer(facts, self.answers.get(case.name) or {"outcome": "unknown", "reason": run.reason})

    def close(self):
        for each in self.runners.values():
            each.close()

    def record(self):
        if len(self.answers) == len(cases_of(self.release)):
            lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(answer)}" for name, answer in self.answers.items())
            lines = lines.replace(str(self.shelf.folder), "/models").replace(str(INSTALLED), "/engines")
            (RECORDINGS / f"{self.release}.json").write_text(f"{{\n{lines}\n}}\n")
