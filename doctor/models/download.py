"""Fetches weights into the Hub cache, in a child process so that Ctrl-C and a stall both end it at once."""

from concurrent.futures import wait

from kernels_probe.channel import Job, emit, serve

REPORT_SECONDS = 0.5


def run(job: Job) -> None:
    from huggingface_hub import hf_hub_download

    from doctor.models.arrivals import Arrivals
    from doctor.models.resuming import PartialFiles
    from doctor.threads import in_parallel, started

    partial_files, arrivals = PartialFiles(job["repo"], job["revision"]), Arrivals()

    def fetch(name: str) -> str:
        partial_files.finish(name)
        return str(hf_hub_download(job["repo"], name, revision=job["revision"]))

    download = started(lambda: in_parallel(fetch, job["files"], workers=8))
    while not wait([download], REPORT_SECONDS).done:
        partial_files.keep()
        emit("arriving", arrived=arrivals.total())
    partial_files.tidy()
    emit("downloaded", paths=download.result())


if __name__ == "__main__":
    serve(run)
