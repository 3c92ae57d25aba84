"""Ten times the usual input, and the round trips that a Hub model takes."""

import tempfile
import venv
from pathlib import Path

from benchmarks.timing import print_table, side_by_side
from tests.support import checkpoints
from tests.support.compiled import PLAIN, SUFFIX, library
from tests.support.deploys import LLMDOCTOR
from tests.support.hub import Hub

LATENCY = 0.5


def _model(folder: Path, shards: int, tensors: int) -> Path:
    figures = checkpoints.TINY | {"layers": 60}
    experts = {f"model.layers.{n % 60}.mlp.experts.{n // 60}.up_proj.weight": ("BF16", [8, 64]) for n in range(tensors)}
    return checkpoints.write(
        folder, checkpoints.llama_config(**figures), checkpoints.llama_tensors(**figures) | experts, shards
    )


def _deploy(folder: Path, scale: int) -> list[str]:
    venv.create(folder / "env")
    site, content = next(folder.glob("env/lib/*/site-packages")), library(folder / "a.so", PLAIN).read_bytes()
    for number in range(150 * scale):
        (site / f"extension{number}{SUFFIX}").write_bytes(content.replace(b"a.so\0", b"%04d\0" % number))
    model = _model(folder / "model", 16 * scale, 10_000 * scale)
    return [LLMDOCTOR, "check", "--depth", "static", "--python", str(folder / "env"), "--model-id", str(model)]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, hub = Path(name), Hub()
        usual = "16 shards, 10,000 tensors, 150 libraries"
        commands = {usual: _deploy(folder / "1", 1), "ten times each": _deploy(folder / "10", 10)}
        print_table(side_by_side(commands, 3), usual)
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(folder / "hf")}
        for shards in (2, 16, 160):
            hub.repos["acme/m"] = _model(folder / f"hub{shards}", shards, 1000)
            seconds = []
            for hub.delay in (0, LATENCY):
                command = [LLMDOCTOR, "check", "--depth", "static", "--model-id", "acme/m"]
                seconds.append(side_by_side({"": command}, 1, env)[""].seconds)
            print(f"{shards:>4} shards on a Hub: {(seconds[1] - seconds[0]) / LATENCY:.1f} round trips in sequence")
        hub.close()
