import os

import pytest

from doctor.engines.installed import observe_software
from doctor.engines.ollama import store
from doctor.engines.ollama.registry import RegistrySource
from doctor.pipeline.request import make_request
from doctor.target import Target
from tests.engines.ollama.helpers import LIBRARY, weights
from tests.support import ollama, rocm
from tests.support.compiled import library
from tests.support.ollama import add_model


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    """The user's store, which holds `big`. No real Ollama is on PATH, and no real store is in sight."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(store, "OF_THE_SERVICE", str(tmp_path / "service"))
    monkeypatch.chdir(tmp_path)
    for name in [each for each in os.environ if each.startswith("OLLAMA_") or each.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    add_model(tmp_path / ".ollama/models", f"{LIBRARY}/big:latest", weights(tmp_path / "big.gguf"))
    return tmp_path / ".ollama/models"


@pytest.fixture(autouse=True)
def registry(tmp_path, monkeypatch):
    """Stands in for every registry, whatever host a name has."""
    with ollama.registry(tmp_path / "registry") as server:
        real = RegistrySource.__init__

        def redirected(self, name, client):
            real(self, name._replace(scheme="http", host=server.address), client)

        monkeypatch.setattr(RegistrySource, "__init__", redirected)
        yield server


@pytest.fixture
def with_rocm(tmp_path, monkeypatch):
    """An installed copy, whose libraries find each other only through the path that it sets."""
    with monkeypatch.context() as compiling:
        compiling.setenv("PATH", os.defpath)
        rocblas = library(tmp_path / "lib/ollama/rocm/librocblas.so.5")
        rocm.hip_library(rocblas.with_name("libggml-hip.so"), rocm.bundle("gfx1030", "gfx1100"), flags=[rocblas])
        library(tmp_path / "bin/ollama", 'const char *read = "OLLAMA_NUM_PARALLEL";').chmod(0o755)
    indexes = (f"rocblas/library/TensileLibrary_lazy_{target}.dat" for target in ("gfx1030", "gfx1100"))
    rocm.write_files(rocblas.parent, dict.fromkeys(indexes, ""))
    return observe_software(make_request({"engine": "ollama"}), Target.here())
