"""A deploy on several machines: how its engine spreads it, and each machine's part."""

import re
from typing import Literal

from doctor.facts.base import Fact, counted
from doctor.facts.finding import Finding, Fix
from doctor.facts.network import Network
from doctor.facts.runs import KernelResult
from doctor.facts.source import Source

# What a machine among several does for a deploy.
Role = Literal[
    "alone",  # it serves the whole deploy
    "ranks",  # it holds some of them
    "spare",  # the others are enough, but it may be chosen in the place of one
    "starter",  # the command runs on it, and it holds no rank
    "no-gpu",
    "too-small",
    "dead",
]
IDLE_ROLES: dict[Role, str] = {
    "no-gpu": "It offers no GPU",
    "too-small": "It has too few GPUs, and the ranks are packed onto a machine that holds them all",
    "dead": "Ray lists it as dead",
}


class Topology(Fact, frozen=True, kw_only=True):
    """How the engine would put a deploy's ranks on several machines. Each rank has one GPU."""

    gpus: int  # on all of them
    nodes: int | None = None  # where the command deals them evenly among so many. Otherwise they are packed.
    node_rank: int = 0  # the command's own place among those
    meeting_flag: str | None = None  # by which each of those commands is told where the first machine is
    meets_at: str | None = None  # its value: None where it is left out, and empty where only a later time will tell
    starter_holds_a_rank: bool = False  # the machine on which the command runs
    lacks: Fix | None = None  # what the command needs before it will use a second machine
    # A regular expression for the command's variables that reach the workers on other machines.
    carries: str = ".*"
    keeps_workers_own: bool = False  # a variable that a worker already has is not replaced
    address_variable: str | None = None  # without it, a worker goes by the address of its default route

    def variables_of_worker(self, own: dict[str, str], given: dict[str, str]) -> dict[str, str]:
        carried = {name: value for name, value in given.items() if re.fullmatch(self.carries, name)}
        return carried | own if self.keeps_workers_own else own | carried


class RankAssignment(Fact, frozen=True, kw_only=True):
    """One machine among several, and the ranks that it was judged for."""

    name: str
    source: Source  # the file that describes it, or the cluster's address
    offered_gpus: int = 0
    role: Role = "alone"
    first_rank: int | None = None  # None where it is given no share of the deploy
    gpus: int = 0  # the number of its ranks
    trouble: Finding | None = None  # why it was not seen, or not to the end

    @property
    def idle_because(self) -> str | None:
        """Says why it would be given nothing, and so is not judged."""
        return IDLE_ROLES.get(self.role)

    @property
    def ranks(self) -> str:
        if self.first_rank is None:
            return ""
        if not self.gpus:
            return "no rank"
        last = self.first_rank + self.gpus - 1
        return f"rank {last}" if self.gpus == 1 else f"ranks {self.first_rank} to {last}"

    @property
    def offer(self) -> str:
        return f"{self.name} offers {counted(self.offered_gpus, 'GPU')}"


class Unreached(Fact, frozen=True):
    """A connection to another node that failed."""

    node: str
    address: str
    error: str


class Traffic(Fact, frozen=True, kw_only=True):
    """What a node really sent to the others."""

    unreached: tuple[Unreached, ...] = ()
    reductions: tuple[KernelResult, ...] = ()


class Node(Fact, frozen=True, kw_only=True):
    """What is known of a machine because it is in a running cluster."""

    address: str
    gpus: int = 0  # as the cluster counts them
    reserved_gpus: int = 0  # by other jobs
    is_alive: bool = True
    is_own: bool = False  # the doctor ran on it, as the server's command would
    network: Network | None = None
    given_variables: dict[str, str] = {}  # the caller's and the command's, of the kind that its network has
    traffic: Traffic | None = None

    def offered_gpus(self, assume_idle: bool) -> int:
        return self.gpus - (0 if assume_idle else self.reserved_gpus) if self.is_alive else 0
