"""Every architecture that transformers knows: whole, broken, and sized from its config alone.

`python -m benchmarks.consistency FOLDER...` measures those checkpoints instead.
"""

import logging
import math
import statistics
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from doctor.engines.doubts import of_model
from doctor.facts.model import Model
from tests.support import architectures, checkpoints, mutations


class Sized(NamedTuple):
    error: float
    is_covered: bool  # the true weights lie within the doubt
    is_widened: bool


def _sized(folder: Path, model: Model, scratch: Path) -> Sized | None:
    error, derived = mutations.error_of_derived_weights(folder, model, scratch), mutations.read(scratch)
    if error is None:
        return None
    spans = [doubt.effect.weights for doubt in of_model(derived, derived.shape)]
    least, most = map(math.prod, zip(*spans, strict=True))
    return Sized(error, least <= 1 / (1 + error) <= most, bool(derived.checkpoint.size_doubts))


def _built(parent: Path) -> Iterator[Path]:
    logging.disable(logging.WARNING)
    for name in architectures.class_names():
        try:
            config, tensors = architectures.saved(name)
        except Exception as error:  # some default configs make no model, and some models need another package
            print(f"Not built: {name}, {type(error).__name__}", flush=True)
        else:
            yield checkpoints.write(parent / name, config, tensors)


def measure(folders: Iterable[Path]) -> None:
    verdicts: dict[str, Counter[str]] = defaultdict(Counter)
    errors: dict[str, list[Sized | None]] = defaultdict(list)
    for folder in folders:
        model = mutations.read(folder)
        verdicts["none"][mutations.verdict(model.problems)] += 1
        if model.problems:
            print(f"{folder.name}: {model.problems[0]}", flush=True)
            continue
        for kind, _, verdict in mutations.mutated_verdicts(folder, model):
            verdicts[kind][verdict] += 1
        with tempfile.TemporaryDirectory() as scratch:
            errors[model.shape.task].append(_sized(folder, model, Path(scratch, "m")))
    _print_verdicts(verdicts)
    _print_errors(errors)


def _print_verdicts(verdicts: dict[str, Counter[str]]) -> None:
    print("\n| Change | Checkpoints | Fail | Warn | Pass |\n|---|---|---|---|---|")
    for kind, counts in verdicts.items():
        shares = " | ".join(f"{counts[verdict] / counts.total():.1%}" for verdict in ("fail", "warn", "pass"))
        print(f"| {kind} | {counts.total():,} | {shares} |")


def _print_errors(errors: dict[str, list[Sized | None]]) -> None:
    print("\n| Task | Sized | Median error | Within 2% | Within 10% | Worst | Widened | In range |")
    print("|---" * 8 + "|")
    for task, found in errors.items():
        if sized := [each for each in found if each]:
            signed, covered, widened = zip(*sized, strict=True)
            sizes = [abs(error) for error in signed]
            within = " | ".join(f"{sum(size <= limit for size in sizes) / len(sizes):.0%}" for limit in (0.02, 0.1))
            median, worst = statistics.median(sizes), f"{min(signed):+.1%}, {max(signed):+.1%}"
            doubt = f"{statistics.mean(widened):.0%} | {statistics.mean(covered):.0%}"
            print(f"| {task} | {len(sized)} of {len(found)} | {median:.2%} | {within} | {worst} | {doubt} |")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        measure(_built(Path(name)))


if __name__ == "__main__":
    measure(map(Path, sys.argv[1:])) if sys.argv[1:] else main()
