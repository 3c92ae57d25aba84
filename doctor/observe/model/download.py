"""Fetches weights into the Hub cache, in a child process so that Ctrl-C and a stall both end it at once."""

from kernels_probe.channel import Job, emit, serve


def run(job: Job) -> None:
    from huggingface_hub import hf_hub_download

    from doctor.threads import in_parallel

    def fetch(name: str) -> str:
        return str(hf_hub_download(job["repo"], name, revision=job["revision"]))

    emit("downloaded", paths=in_parallel(fetch, job["files"], workers=8))


if __name__ == "__main__":
    serve(run)
