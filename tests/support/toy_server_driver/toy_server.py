"""A made-up server that is built as real ones are: an HTTP front end, and a spawned process for each rank."""

import argparse
import ctypes
import logging
import multiprocessing
import os
import signal
import socket
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import fastapi
import jinja2
import torch
import torch.distributed as dist
import uvicorn

log = logging.getLogger("toy_server")


def rank_main(flags, rank, pipe):
    try:
        work(flags, rank, pipe)
    except Exception:
        log.exception("A rank failed.")  # the front end learns only that it did


def work(flags, rank, pipe):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", "tcp://127.0.0.1:29500", world_size=flags.ranks, rank=rank)
    layer = build(flags, rank)
    capture(flags, layer)
    devices = [None] * flags.ranks
    dist.all_gather_object(devices, str(layer.weight.device))
    assert devices == [f"cuda:{each}" for each in range(flags.ranks)]
    SharedMemory(flags.shared, create=True, size=64) if flags.shared and rank == 0 else None
    Path(f"/dev/shm/{flags.shared}.file").touch() if flags.shared else None
    pipe.send("ready")
    while prompt := pipe.recv():
        if flags.fault == "crash in request":
            os.kill(os.getpid(), signal.SIGSEGV)
        pipe.send(tuple(layer(torch.empty(len(prompt), 1024, device="cuda")).shape))


def build(flags, rank):
    log.info("Building the model")
    try:
        import an_optional_extra  # noqa: F401
    except ImportError:
        log.exception("Going on without the extra.")
    if flags.fault == "last rank" and rank == flags.ranks - 1:
        raise ValueError("7 heads do not divide")
    if flags.fault == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    layer = torch.nn.Linear(1024, 1024, bias=False, device="cuda")
    log.info("Weights take %d", torch.cuda.memory_allocated())
    assert ctypes.CDLL(None).ncclAllReduce() == 0
    return layer


def capture(flags, layer):
    if flags.eager:
        return
    log.info("Capturing graphs")
    if flags.fault == "few graphs" and flags.graphs == 1:
        raise ValueError("one size is too few")
    if flags.fault == "slip in capture":
        len(None)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layer(torch.empty(16, 1024, device="cuda"))
    graph.is_new_in_this_release() if flags.fault == "new graph method" else graph.replay()


def app_of(flags, pipe):
    app = fastapi.FastAPI()

    @app.get("/health")
    def health():
        if flags.fault == "guarded":
            raise fastapi.HTTPException(401)
        socket.create_connection(("127.0.0.1", flags.port)).close()  # as a server that warms itself up does

    @app.get("/v1/models")
    def models():
        return {"data": [{"id": "toy", "max_model_len": 77}]}

    @app.post("/v1/completions")
    def complete(body: dict):
        assert body["model"] == "toy"
        if flags.fault == "bad defaults":
            raise fastapi.HTTPException(400, "the penalty must be above zero")
        pipe.send(body["prompt"])
        return pipe.recv()

    @app.post("/v1/chat/completions")
    def chat(body: dict):
        if not flags.template:
            raise fastapi.HTTPException(400, "There is no chat template.")
        try:
            prompt = jinja2.Template(flags.template).render(messages=body["messages"])
        except jinja2.TemplateError as error:
            raise fastapi.HTTPException(400, str(error)) from None
        return complete(body | {"prompt": prompt})

    return app


def main():
    parser = argparse.ArgumentParser()
    for flag, default in {"--port": 8000, "--ranks": 1, "--fault": "", "--template": "", "--shared": ""}.items():
        parser.add_argument(flag, type=type(default), default=default)
    flags, spawn = parser.parse_args(), multiprocessing.get_context("spawn")
    pipes, ranks = [], []
    for rank in range(flags.ranks):
        near, far = spawn.Pipe()
        ranks.append(spawn.Process(target=rank_main, args=(flags, rank, far)))
        ranks[-1].start()
        far.close()
        pipes.append(near)
    try:
        for pipe in pipes:
            pipe.recv()
    except EOFError:
        raise RuntimeError("The ranks did not start.") from None
    if flags.fault == "front end":
        ranks[0].terminate()
        ranks[0].join()
        raise ValueError("the parser is unknown")
    uvicorn.run(app_of(flags, pipes[0]), port=flags.port)


if __name__ == "__main__":
    main()
