"""The nearest settings that pass every static check, in the engine's own flags."""

import bisect
import itertools
import shlex
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from doctor.engines import ENGINES
from doctor.facts import Facts, Finding, Fix, Request
from doctor.launch.spelling import can_spell, pasteable, speaks_engine, spell, with_changes
from doctor.pipeline.judging import run_checks, with_plan
from doctor.plugin import Check

Changes = dict[str, Any]
OFFERED = 3
STEP = 256
SHORTEST_CONTEXT = 1024
MEMORY = ("memory.vram", "memory.ram")
# What may cure each cause, the mildest first. Whatever the engine or the hardware refuses drops out when it is tried.
CURES: dict[str, tuple[Changes, ...]] = {
    **dict.fromkeys(
        ("dtype.supported", "dtype.overflow"), tuple({"dtype": d} for d in ("bfloat16", "float16", "float32"))
    ),
    "attention.supported": ({"attention": "auto"}, {"attention": "eager"}, {"dtype": "bfloat16"}),
    "quant.checkpoint": ({"quantize": None},),
}


def with_remedies(
    facts: Facts, findings: list[Finding], checks: Sequence[Check], root_cause: str | None
) -> list[Finding]:
    blocked = {finding.id for finding in findings if finding.blocks}
    if root_cause not in (*CURES, *MEMORY, "parallel.shape", "model.context"):
        return findings
    warned_already = {finding.id for finding in findings if finding.status == "warn"} - set(MEMORY)

    def passes(changes: Changes) -> bool:
        """A fix that only just fits, or that brings a warning of its own, is no fix."""
        tried = run_checks(checks, with_plan(changed(facts.request, changes), facts), "static")
        risks = {each.id for each in tried if each.status == "warn" and not each.ignored} - warned_already
        return not any(each.blocks for each in tried) and not risks & {*MEMORY, *blocked, "quant.supported"}

    search = _Search(facts, passes)
    found = list(itertools.islice(search.cures(root_cause or ""), OFFERED))
    return [
        _with_fix(each, facts.request, found) if each.blocks and each.id == root_cause else each for each in findings
    ]


def changed(request: Request, changes: Changes) -> Request:
    settings = {name: value for name, value in changes.items() if name in Request.__struct_fields__}
    options = request.options | {name: value for name, value in changes.items() if name not in settings}
    launch = request.launch
    if launch:
        unset = {name: None if value == "auto" else value for name, value in changes.items()}
        launch = replace(launch, arguments=tuple(with_changes(request, launch.arguments, unset)))
    return replace(request, **settings, options=options, launch=launch)


class _Search:
    def __init__(self, facts: Facts, passes: Callable[[Changes], bool]) -> None:
        self.facts, self.request, self.plan, self.passes = facts, facts.request, facts.plan, passes

    def cures(self, cause: str) -> Iterator[Changes]:
        if cause in MEMORY:
            yield from self._smaller()
            return
        candidates = list(CURES.get(cause, ()))
        if cause == "parallel.shape":
            candidates = [{"num_shard": count} for count in range(self.plan.tensor_parallel - 1, 0, -1)]
            candidates.append({"num_shard": 1, "pipeline": self.plan.gpus_needed})
        if cause == "model.context" and self.plan.context_limit:
            candidates = [self._length(self.plan.context_limit)]
        yield from filter(None, map(self._passing, filter(self._is_usable, candidates)))

    def _passing(self, changes: Changes) -> Changes | None:
        """The changes by themselves, or else with a shorter context."""
        return changes if self.passes(changes) else self._shortened(changes)

    def _is_usable(self, changes: Changes) -> bool:
        is_known = all(can_spell(self.request, name) for name in changes)
        takes_options = speaks_engine(self.request) or changes.keys() <= set(Request.__struct_fields__)
        return is_known and takes_options and changed(self.request, changes) != self.request

    def _smaller(self) -> Iterator[Changes]:
        """Each kind of change is offered once, at its mildest. Then the same, with a shorter context too."""
        kinds = [[changes for changes in kind if self._is_usable(changes)] for kind in self._savings()]
        if shorter := self._shortened({}):
            yield shorter
        enough = [next(filter(self.passes, kind), None) for kind in kinds]
        yield from filter(None, enough)
        if not shorter:
            rest = [kind for kind, found in zip(kinds, enough, strict=True) if not found]
            yield from filter(None, (next(filter(None, map(self._shortened, kind)), None) for kind in rest))
        if not shorter and not any(enough):
            both = [more | less for more in kinds[0][-1:] for kind in kinds for less in kind if "quantize" in less]
            yield from filter(None, map(self._passing, both))

    def _savings(self) -> list[list[Changes]]:
        plan, request = self.plan, self.request
        at_hand = sum(gpu.ordinal is not None for gpu in self.facts.machine.gpus) if plan.gpus else 0
        per_shard = max(plan.gpus_needed // (request.num_shard or 1), 1) if plan.uses_nccl else 1
        is_stored = plan.quantization is not None and not plan.quantization.at_load
        own = [list(kind) for kind in ENGINES[request.engine].savings if not (is_stored and "quantize" in kind[0])]
        return [
            [{"num_shard": n} for n in range(plan.gpus_needed // per_shard + 1, at_hand // per_shard + 1)],
            *own,
            [{"batch_size": plan.batch_size >> n} for n in range(1, plan.batch_size.bit_length())],
        ]

    def _length(self, tokens: int) -> Changes:
        limits_prompt = self.request.max_input_tokens or self.plan.max_input_tokens < self.plan.max_total_tokens
        prompt = min(self.request.max_input_tokens or tokens, tokens - 1)
        return {"max_total_tokens": tokens} | ({"max_input_tokens": prompt} if limits_prompt else {})

    def _shortened(self, changes: Changes) -> Changes | None:
        longest = min(self.plan.max_total_tokens, self.plan.context_limit or self.plan.max_total_tokens)
        lengths = range(SHORTEST_CONTEXT, longest, STEP)
        if (
            not lengths
            or not can_spell(self.request, "max_total_tokens")
            or not self.passes(changes | self._length(lengths[0]))
        ):
            return None
        too_long = bisect.bisect(lengths, False, key=lambda tokens: not self.passes(changes | self._length(tokens)))
        return changes | self._length(lengths[too_long - 1])


def _with_fix(finding: Finding, request: Request, cures: list[Changes]) -> Finding:
    if not cures or finding.fix is None:
        return finding
    # Leaving a flag out cannot be written as one, so only the whole command shows it.
    tried = tuple(shlex.join(spell(request, each)) for each in cures if not {None, "auto"} & set(each.values()))
    return replace(finding, fix=Fix(finding.fix.text, pasteable(changed(request, cures[0])), tried))
