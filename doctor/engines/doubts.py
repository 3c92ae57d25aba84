"""What an estimate of memory leaves out. A doubt widens its range, in the direction and by the amount that it can."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import astuple, replace

from doctor.facts.base import size
from doctor.facts.model import Model, Shape
from doctor.facts.plan import MemoryBudget
from doctor.launch.command_line import CommandLine
from doctor.launch.effect import ANY_CACHE, ANYTHING, Effect, Span


class Doubt(NamedTuple):
    reason: str  # a sentence, without its full stop
    effect: Effect


def of_flags(flags: Iterable[str], line: CommandLine[Any]) -> Iterator[Doubt]:
    """Gives one doubt for the flags that move the same memory. An unlisted flag names an unread file of flags."""
    together: dict[str, list[str]] = {}
    for flag in flags:
        together.setdefault(line.memory_group(flag) or "", []).append(flag)
    for globs, names in together.items():
        yield Doubt(f"The estimate leaves out {', '.join(names)}", line.moves_memory.get(globs, ANYTHING))


def of_model(model: Model, shape: Shape) -> Iterator[Doubt]:
    if model.checkpoint and model.is_derived:
        # What no key tells, such as a projector's design. Most architectures come this near.
        yield Doubt("The weights were worked out from the config alone", Effect(weights=Span(0.9, 1.1)))
        for reason, least, most in map(astuple, model.checkpoint.size_doubts):
            yield Doubt(reason, Effect(weights=Span(least, most)))
    has_cache = shape.task in ("causal", "vision-language")
    if has_cache and not (shape.layers and (shape.heads or shape.state_elements)):
        yield Doubt("The config's layers or heads were not understood, so the cache is not counted", ANY_CACHE)
    elif has_cache and shape.unknown_layout:
        # Such layouts are made to save memory, but an index or a state can add to it.
        reason = f"The cache's layout is not known ({', '.join(shape.unknown_layout)}), and is counted as a plain one"
        yield Doubt(reason, Effect(cache=Span(0, 1.5)))


def widened(budget: MemoryBudget, doubts: Sequence[Doubt]) -> MemoryBudget:
    if not doubts:
        return budget
    change = _change(budget, [doubt.effect for doubt in doubts])
    more = None if math.isinf(change.high) else round(change.high)
    return replace(budget, may_save_bytes=round(-change.low), may_add_bytes=more)


def described(doubt: Doubt, budget: MemoryBudget | None) -> str:
    change = _change(budget, [doubt.effect]) if budget else Span(0, 0)
    ways = []
    if change.high > 0:
        ways.append("any amount more" if math.isinf(change.high) else f"up to {size(round(change.high))} more")
    if change.low < 0:
        ways.append(f"up to {size(round(-change.low))} less")
    return f"{doubt.reason}: it may need {', or '.join(ways)}." if ways else f"{doubt.reason}."


def _change(budget: MemoryBudget, effects: Sequence[Effect]) -> Span:
    weights = _scaled(budget.weights_bytes, [effect.weights for effect in effects])
    cache = _scaled(budget.kv_bytes, [effect.cache for effect in effects])
    low = sum(each.device_share.low * budget.available_bytes + each.extra_bytes.low for each in effects)
    high = sum(each.device_share.high * budget.available_bytes + each.extra_bytes.high for each in effects)
    # What the engine can do without is already left out of the lowest bound.
    saved_in_cache = min(cache.low + budget.reclaimable_bytes, 0)
    return Span(weights.low + saved_in_cache + low, weights.high + cache.high + high)


def _scaled(amount: int, factors: Sequence[Span]) -> Span:
    """Gives what the factors together take from the amount, and add to it."""
    low, high = math.prod(factor.low for factor in factors), math.prod(factor.high for factor in factors)
    return Span(amount * (low - 1), high if math.isinf(high) else amount * (high - 1))
