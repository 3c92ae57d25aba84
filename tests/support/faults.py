"""An interpreter in which importing torch does something else, such as crash."""

import sys


def python_with(folder, on_import_of_torch, emulated_cpu=None):
    """The doctor's own interpreter, which runs the given code just before torch would be imported."""
    folder.mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(
        "import os, signal, subprocess, sys, time\n"
        "def hook(event, arguments):\n"
        "    if event == 'import' and arguments[0] == 'torch' and not hasattr(hook, 'fired'):\n"
        "        hook.fired = True\n"
        f"        exec({on_import_of_torch!r}, globals())\n"
        "sys.addaudithook(hook)\n"
    )
    wrapper = folder / "python"
    emulator = f"qemu-x86_64 -cpu {emulated_cpu}" if emulated_cpu else ""
    wrapper.write_text(f'#!/bin/sh\nPYTHONPATH="{folder}" exec {emulator} "{sys.executable}" "$@"\n')
    wrapper.chmod(0o755)
    return wrapper


def python_patching(folder, patch):
    """The doctor's own interpreter, which runs the given code on a torch that is already imported."""
    return python_with(folder, f"import torch\n{patch}")
