"""Tries each card's sizes, up to the first machine that holds the load."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from doctor.facts import Report
from doctor.facts.fit import Shortfall
from doctor.facts.plan import Plan
from doctor.launch.spelling import Changes
from doctor.sizing.attempts import MEMORY, Attempt, Load
from doctor.sizing.hardware import Hardware, Sizes, candidates
from doctor.sizing.spilling import SpillingAttempt
from doctor.sizing.what_ifs import WhatIfs

ROOMY_CARD = "4096GB:sm90"  # on which the weights are counted whole
ONLY_JUST = "It holds the load by less than the estimate's error"


class Found(NamedTuple):
    attempt: Attempt
    next_smaller: Shortfall | None


class Search:
    """A `method` is a quantization to make at load, and None leaves the precision as it was asked for.

    A row of one card has no smaller count to be compared with, so it is compared with the `baselines`.
    """

    def __init__(self, what_ifs: WhatIfs, load: Load, methods: Sequence[str], baselines: Sequence[Hardware]) -> None:
        self._what_ifs, self._load, self._methods = what_ifs, load, (None, *methods)
        self._sized = what_ifs.engine.sized_for(load.context, what_ifs.request.batch_size)
        self._attempt = functools.cache(self._tried)
        self._weights = functools.cache(self._counted_weights)
        self._baselines = sorted(baselines, key=lambda each: -each.memory_bytes)

    def run(self, cards: Sequence[Sizes]) -> tuple[list[Found], list[Attempt]]:
        """Gives what fits, and the most that was tried of each card of which nothing does."""
        found: dict[tuple[Hardware, str | None], Found] = {}
        refused: list[Attempt] = []
        for whole in cards:
            smaller = sizes = self._usable(whole)
            for method in self._methods:  # each is offered only where it needs less than the one before
                if fitting := list(self._first_that_fit(smaller, method)):
                    found |= {(each.attempt.hardware, method): each for each in fitting}
                    smaller = smaller[: smaller.index(fitting[0].attempt.hardware)]
            if smaller == sizes:
                refused += [self._attempt(sizes[-1], method) for method in self._methods]
        return list(found.values()), refused

    def _usable(self, sizes: Sizes) -> Sizes:
        """Keeps the first in any case, so that there is a reason to give."""
        can_cluster = self._what_ifs.engine.across_machines(2) is not None
        return (sizes[0], *(each for each in sizes[1:] if self.can_spread and (can_cluster or each.machines == 1)))

    @functools.cached_property
    def can_spread(self) -> bool:
        """Tells whether the engine's command can be made to use more than one GPU."""
        changes = {**self._sized, **self._what_ifs.engine.across_gpus(2)}
        return self._what_ifs.on(f"2x{ROOMY_CARD}", changes).report.plan.gpus_needed > 1

    def _first_that_fit(self, sizes: Sizes, method: str | None) -> Iterator[Found]:
        """Yields the first that fits and, if that one is tight, the next too."""
        start = max(sum(each.memory_bytes < self._weights(method) for each in sizes) - 1, 0)
        while start and not self._attempt(sizes[start], method).shortfall:
            start -= 1
        for hardware in sizes[start:]:
            attempt = self._attempt(hardware, method)
            if not attempt.shortfall:
                yield Found(attempt, self._next_smaller(hardware, method))
                if not attempt.is_tight:
                    return

    def _next_smaller(self, hardware: Hardware, method: str | None) -> Shortfall | None:
        """Gives fewer of the same card. For one card, it gives the largest baseline below it that fails."""
        if fewer := [each for each in candidates(hardware.card) if each.cards < hardware.cards]:
            attempt = self._attempt(fewer[-1], method)
            if attempt.is_tight and not attempt.shortfall:
                return attempt.falling_short(MEMORY, ONLY_JUST, only_just=True)
            return attempt.shortfall
        smaller = (each for each in self._baselines if each.memory_bytes < hardware.memory_bytes)
        return next(filter(None, (self._attempt(each, method).shortfall for each in smaller)), None)

    def _changes(self, method: str | None) -> Changes:
        return {**self._sized, **({"quantize": method} if method else {})}

    def _counted_weights(self, method: str | None) -> int:
        return sum(budget.weights_bytes for budget in self._what_ifs.plan(ROOMY_CARD, self._changes(method)).memory)

    def _tried(self, hardware: Hardware, method: str | None) -> Attempt:
        """Judges a deploy, and tries another value where a flag that the user left open is all that is wrong."""
        engine, machines = self._what_ifs.engine, hardware.machines
        across = engine.across_machines(machines) if machines > 1 else None
        changes = {**self._changes(method), **engine.across_gpus(hardware.gpus // machines), **(across or {})}
        command, report = self._what_ifs.on(hardware.one_machine, changes, machines)
        while (flag := self._other_flag(report)) and changes != {**changes, **flag}:
            changes |= flag
            command, report = self._what_ifs.on(hardware.one_machine, changes, machines)
        if not engine.spills_to_ram:
            return Attempt(hardware, command, report, self._load, engine)

        def plan_for(context: int, sequences: int) -> Plan:
            return self._what_ifs.plan(hardware.one_machine, {**changes, **engine.sized_for(context, sequences)})

        return SpillingAttempt(hardware, command, report, self._load, engine, plan_for)

    def _other_flag(self, report: Report) -> Changes | None:
        request = self._what_ifs.request
        if report.root_cause == "dtype.supported" and request.dtype == "auto":
            return {"dtype": "float16"}
        if report.root_cause == "parallel.shape" and not (request.num_shard or report.plan.spans_machines):
            return next(iter(self._what_ifs.engine.other_splits(report.plan)), None)
        return None
