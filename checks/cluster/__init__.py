"""Checks of a deploy's machines together. They are given the facts of each in `facts.machines`."""

from .consistency import check_nodes_agree
from .network import check_nodes_pick_reachable_addresses
from .placement import check_ranks_can_be_placed
from .traffic import check_nodes_reach_each_other

__all__ = [
    "check_nodes_agree",
    "check_nodes_pick_reachable_addresses",
    "check_nodes_reach_each_other",
    "check_ranks_can_be_placed",
]
