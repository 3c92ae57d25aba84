"""A dry-run driver for a made-up server, which knows only its command and its log."""

import os
import sys

from kernels_probe.simulation import journal
from kernels_probe.simulation.serving.server import Server
from kernels_probe.simulation.serving.signs import LogLine

PACKAGE = "toy_server"
LOG_LINES = (
    LogLine("^Building", "model"),
    LogLine(r"^Weights take (\d+)", "profile", lambda size: journal.note_rank(0, weights_bytes=int(size))),
    LogLine("^Capturing", "graphs"),
)


def adjust(flags):
    flags.graphs = 1 if journal.takes_short_cut("graphs") else 50
    flags.eager = journal.leaves_out("CUDA graphs")


def variables(scratch):
    return {}


def load():
    sys.path.append(os.path.dirname(__file__))
    import fastapi  # noqa: F401


start = Server(PACKAGE, LOG_LINES, adjust).start
