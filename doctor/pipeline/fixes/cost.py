"""How much a fix gives up, so that the one which gives up least comes first.

The unit is one halving of the context, or of the batch. The other prices are a judgement.
"""

import math

from doctor.facts import Facts
from doctor.launch.spelling import Changes

AMPLE_CONTEXT = 32768  # where no length was asked for, what lies beyond this is seldom missed
ANY_CUT = 1.0
KEEPS_OUTPUT = {"gpu_memory_utilization": 0.25, "num_shard": 0.5}
NARROWER_CACHE = 1.5
EIGHT_BIT_WEIGHTS, NARROWER_WEIGHTS = 3.0, 5.0
ENGINES_OWN = 4.0  # such as layers that are left on the CPU
LENGTHS = ("max_total_tokens", "max_input_tokens")


def fix_cost(changes: Changes, facts: Facts) -> float:
    return lost_context(changes, facts) + _price({k: v for k, v in changes.items() if k not in LENGTHS}, facts)


def lost_context(changes: Changes, facts: Facts) -> float:
    if "max_total_tokens" not in changes:
        return 0
    kept, whole = int(changes["max_total_tokens"]), facts.plan.max_total_tokens
    wanted = facts.request.max_total_tokens or min(whole, AMPLE_CONTEXT)
    return max(math.log2(wanted / kept), 0) + ANY_CUT * (1 - kept / whole)


def _price(changes: Changes, facts: Facts) -> float:
    price = sum(KEEPS_OUTPUT.get(name, 0) for name in changes)
    if "quantize" in changes:
        return price + (EIGHT_BIT_WEIGHTS if str(changes["quantize"]).endswith("8") else NARROWER_WEIGHTS)
    if "kv_cache_dtype" in changes:
        return price + NARROWER_CACHE
    if "batch_size" in changes:
        return price + math.log2(facts.plan.batch_size / changes["batch_size"])
    return price + (ENGINES_OWN if changes.keys() - KEEPS_OUTPUT.keys() else 0)
