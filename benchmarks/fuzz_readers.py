"""Fuzzes the ELF, fatbin and GGUF readers: `pip install atheris`, then `python -m benchmarks.fuzz_readers SEEDS`.

SEEDS is a folder of small libraries and GGUF files. Any exception, or an input that takes long, is a bug.
"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["doctor"]):
    from doctor.facts.stack import Stack
    from doctor.models.gguf import read_gguf
    from doctor.models.headers import DamagedFile
    from doctor.software.installed.interpreter import Interpreter
    from doctor.software.installed.libraries import observe_libraries
    from doctor.target import Target

SITE = Path(tempfile.mkdtemp())


def read(content: bytes) -> None:
    if content.startswith(b"GGUF"):
        with contextlib.suppress(DamagedFile):
            read_gguf(io.BytesIO(content), len(content))
        return
    (SITE / "extension.so").write_bytes(content)
    observe_libraries(Stack(), Interpreter(sys.executable, [str(SITE)], [".so"]), Target.here(), {})


atheris.Setup(sys.argv, read)
atheris.Fuzz()
