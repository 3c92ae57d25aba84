"""Describes a machine to the stand-in driver in driver.c."""

import os
import subprocess
from pathlib import Path

HANG, CRASH = -1, -2
T4 = {"name": "Tesla T4", "sm": 75, "total": 15360}
A10G = {"name": "NVIDIA A10G", "sm": 86, "total": 23028}
H100 = {"name": "NVIDIA H100 80GB HBM3", "sm": 90, "total": 81559}


def build(folder):
    for name in ("libnvidia-ml.so.1", "libcuda.so.1"):
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["gcc", "-w", "-shared", "-fPIC", "-o", folder / name, source], check=True)
    return folder


def environment(folder, gpus, **settings):
    order = ",".join(str(index) for index in range(len(gpus)))
    defaults = {"version": "580.65.06", "cuda": 13000, "reserved": 500, "holder": os.getpid(), "order": order}
    values = defaults | settings | {"count": len(gpus)}
    values |= {f"{key}_{index}": value for index, gpu in enumerate(gpus) for key, value in gpu.items()}
    return {f"STANDIN_{key.upper()}": str(value) for key, value in values.items()} | {"LD_LIBRARY_PATH": str(folder)}
