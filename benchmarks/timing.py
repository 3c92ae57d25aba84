"""Times whole commands side by side, so that a ratio of medians means the same on any machine."""

import os
import statistics
import subprocess
import time
from typing import NamedTuple


class Timing(NamedTuple):
    seconds: float
    peak_mib: float


def once(command: list[str], env: dict[str, str] | None = None, allowed: tuple[int, ...] = (0,)) -> Timing:
    started = time.perf_counter()
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(command, env=os.environ | (env or {}), stdin=quiet, stdout=quiet, stderr=quiet)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in allowed:
        raise SystemExit(f"{' '.join(command)} exited with {process.returncode}")
    return Timing(time.perf_counter() - started, usage.ru_maxrss / 1024)


def side_by_side(
    commands: dict[str, list[str]], rounds: int, env: dict[str, str] | None = None, allowed: tuple[int, ...] = (0,)
) -> dict[str, Timing]:
    """Interleaved, after one round that warms the caches."""
    runs = [{name: once(command, env, allowed) for name, command in commands.items()} for _ in range(rounds + 1)][1:]
    return {
        name: Timing(statistics.median(run[name].seconds for run in runs), max(run[name].peak_mib for run in runs))
        for name in commands
    }


def print_table(timings: dict[str, Timing], baseline: str) -> None:
    for name, timing in timings.items():
        ratio = timing.seconds / timings[baseline].seconds
        print(f"{name:<44} {timing.seconds:7.3f} s {ratio:6.2f}x {timing.peak_mib:7.0f} MiB")
