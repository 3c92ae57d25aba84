#!/usr/bin/env bash
# Runs tests/e2e/test_on_gpu.py with a Python's own torch and transformers. It needs no network, and changes no package.
set -euo pipefail
python=${1:?the Python that has torch and transformers}
pack=$(realpath "${2:?the folder that gpu_pack.sh made}")
GPU_RESULTS=$(realpath -m "${3:?the folder for the results}")
seconds=${4:?the time limit}
export GPU_RESULTS
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# An environment that sees that Python's packages, so that pip adds only what is missing or too old.
"$python" -m venv --without-pip "$work/env"
own=$work/env/bin/python
"$python" - >"$("$own" -c 'import site; print(site.getsitepackages()[0])')/machine.pth" <<'PYTHON'
import importlib.util
import site
import sys

if missing := [name for name in ("torch", "transformers") if not importlib.util.find_spec(name)]:
    sys.exit(f"{sys.executable} has no {' or '.join(missing)}. Name a Python that has, with PYTHON=.")
folders = [each for each in sys.path if each in (*site.getsitepackages(), site.getusersitepackages())]
print(f"import site; list(map(site.addsitedir, {folders!r}))")
PYTHON
cd "$(dirname "$0")/.."
pip=("$pack"/pip-*.whl)
if ! PIP_CONFIG_FILE=/dev/null "$own" "${pip[0]}/pip" --isolated install --quiet --no-index --no-cache-dir \
  --find-links "$pack" --editable . pytest accelerate bitsandbytes; then
  echo "$pack does not suit $("$own" --version) and this checkout. Make it again: make gpu-pack FOR_PYTHON=..." >&2
  exit 2
fi

mkdir -p "$GPU_RESULTS"
# The machine's own plugins for pytest stay out. On an interrupt, pytest still writes what it has.
PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONUNBUFFERED=1 timeout --verbose --signal INT --kill-after 10 "$((seconds - SECONDS - 10))" \
  "$own" -m pytest tests/e2e/test_on_gpu.py --verbose --durations 10 --basetemp "$work/tmp" --junitxml "$GPU_RESULTS/tests.xml"
