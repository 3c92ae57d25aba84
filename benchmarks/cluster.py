"""--cluster on more and more real Ray nodes, which all share this machine's cores."""

import statistics
import tempfile
import time
from pathlib import Path

import msgspec

from doctor.facts.cluster import RankAssignment
from doctor.facts.report import Member, Observations
from doctor.pipeline.deployment import Batch, Deployment
from doctor.pipeline.judge import judge_batch
from doctor.pipeline.placement.ranks import assign_ranks
from doctor.pipeline.session import Session
from doctor.pipeline.software import Recorded
from doctor.progress import Progress
from doctor.runners.ray.bundle import write_bundle
from doctor.target import Target
from tests.support.ray_nodes import Cluster

SIZES = (1, 2, 4, 8)
ROUNDS = 3
MANY = 1000


def _seconds(cluster: Cluster, depth: str) -> float:
    started = time.perf_counter()
    code, _ = cluster.check("--device", "cpu", "--depth", depth)
    assert code == 0
    return time.perf_counter() - started


def _judging_seconds(member: Member) -> float:
    """Times what the doctor's own process does, for many copies of a node that was really seen."""
    encoded = msgspec.json.encode(member.facts)
    started, sites = time.perf_counter(), []
    for number in range(MANY):
        seen = msgspec.json.decode(encoded, type=Observations)
        sites.append(
            Deployment(member.request, Recorded(), seen, RankAssignment(name=f"node{number}", source=member.source))
        )
    judge_batch(Batch(assign_ranks(sites)), Session(Target.here(), Progress()))
    return time.perf_counter() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_bundle(Path(folder, "bundle.zip"))
        print(f"Each node is sent {Path(folder, 'bundle.zip').stat().st_size / 1e6:.1f} MB.")
    for size in SIZES:
        with Cluster([({}, 0)] * size) as cluster:
            static = statistics.median(_seconds(cluster, "static") for _ in range(ROUNDS))
            print(f"{size} nodes: static {static:.1f} s, probe {_seconds(cluster, 'probe'):.1f} s", flush=True)
            _, report = cluster.check("--device", "cpu", "--depth", "static")
    member = msgspec.convert(report["reports"][0], Member)
    size = len(msgspec.json.encode(member.facts))
    print(f"Judging {MANY:,} nodes of {size / 1e3:.0f} kB each: {_judging_seconds(member):.0f} s")
