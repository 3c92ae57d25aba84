"""A dry-run driver for a made-up engine. The first argument names what the engine does at start-up."""

import importlib
import os
import sys

from kernels_probe.simulation.patching import Name

PACKAGE = "toy_engine"


def variables(scratch):
    return {}


def load():
    sys.path.append(os.path.dirname(__file__))
    importlib.import_module(os.environ.get("TOY_IMPORTS", PACKAGE))
    Name(os.environ.get("TOY_PRIVATE_NAME", f"{PACKAGE}:serve")).get()


def start(launch):
    engine = sys.modules[PACKAGE]
    name, *arguments = launch.arguments
    getattr(engine, name)(*arguments)
