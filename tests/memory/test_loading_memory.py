"""What loading takes, beside the weights."""

import pytest

from doctor.facts.base import MIB
from tests.support.deploys import facts_of, machine


@pytest.mark.parametrize(
    ("cards", "quantize", "mebibytes"),
    [((), "nf4", 16 * 14336 * 4096 // MIB + 400), ((), None, 0), (("A10G",), "nf4", 0)],
)
def test_only_quantizing_on_the_cpu_needs_room_of_its_own(llama_8b, cards, quantize, mebibytes):
    (budget,) = facts_of(machine(*cards), llama_8b, quantize=quantize).plan.memory
    assert budget.overhead_parts.get("quantizing", 0) == mebibytes * MIB
