"""The entry point. It is started by path, so that nothing else of the doctor's reaches the target's sys.path."""

import importlib
import importlib.util
import os
import sys


def main() -> None:
    folder = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != folder]
    spec = importlib.util.spec_from_file_location("kernels_probe", os.path.join(folder, "__init__.py"))
    assert spec is not None
    sys.modules["kernels_probe"] = importlib.util.module_from_spec(spec)

    from kernels_probe.channel import serve

    serve(lambda job: importlib.import_module("kernels_probe." + job["job"]).run(job))


if __name__ == "__main__":
    main()
