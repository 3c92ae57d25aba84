"""A 1 GB log, with its cause at the very end."""

import tempfile
from pathlib import Path

from benchmarks.timing import once
from tests.support.deploys import LLMDOCTOR

TRAFFIC = "".join(
    f'INFO:     10.0.0.{n % 250}:{40000 + n} - "POST /v1/chat/completions HTTP/1.1" 200 OK\n'
    f"INFO 03-04 10:00:05 [loggers.py:127] Engine 000: Avg prompt throughput: {n}.0 tokens/s, Running: {n % 9} reqs\n"
    for n in range(5000)
)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        path = Path(name, "server.log")
        with path.open("w") as log:
            log.writelines(TRAFFIC for _ in range(10**9 // len(TRAFFIC) + 1))
            log.write("torch.OutOfMemoryError: CUDA out of memory.\n")
        timing = once([LLMDOCTOR, "explain", str(path)])
        print(f"1 GB in {timing.seconds:.0f} s and {timing.peak_mib:.0f} MiB, exit {timing.code}")
