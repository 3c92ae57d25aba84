#!/usr/bin/env bash
# Gathers the wheels that `make test-gpu` needs on an x86-64 machine that has only torch and transformers.
set -euo pipefail
python=${1:?a Python of the version that the machine has, with pip}
cuda=${2:?the CUDA release of its torch, such as 130}
pack=$(realpath -m "${3:?the folder to create}")
most_bytes=60000000
source=$(cd "$(dirname "$0")/.." && pwd)
if [ -e "$pack" ] && ! compgen -G "$pack/bitsandbytes-*.whl" >/dev/null; then
  echo "$pack exists and is not a pack, so it will not be replaced." >&2
  exit 2
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

download() {
  "$python" -m pip download --quiet --constraint "$source/constraints.txt" --only-binary :all: \
    --platform=manylinux{_2_28,_2_24,2014,2010}_x86_64 "$@"
}
download --dest "$work/pack" "$source" pytest pip hatchling editables
download --dest "$work/pack" --no-deps accelerate
download --dest "$work" --no-deps bitsandbytes

# bitsandbytes has a library for each release of CUDA and ROCm, and they are nearly all of its size.
"$python" -m pip install --quiet --root-user-action ignore --target "$work/tools" wheel
wheel() { PYTHONPATH=$work/tools "$python" -m wheel "$@" >/dev/null; }
wheel unpack --dest "$work/unpacked" "$work"/bitsandbytes-*.whl
if ! compgen -G "$work/unpacked/*/bitsandbytes/libbitsandbytes_cuda$cuda.so" >/dev/null; then
  echo "bitsandbytes has no library for FOR_CUDA=$cuda. It has:" $(find "$work/unpacked" -name '*_cuda*.so' -printf '%f\n' | sort) >&2
  exit 2
fi
find "$work/unpacked" -name 'libbitsandbytes_*.so' ! -name '*_cpu.so' ! -name "*_cuda$cuda.so" -delete
wheel pack --dest-dir "$work/pack" "$work"/unpacked/*

bytes=$(du --bytes --summarize "$work/pack" | cut -f1)
if ((bytes >= most_bytes)); then
  echo "The pack would take $bytes bytes, and must stay under $most_bytes." >&2
  exit 1
fi
rm -rf "$pack"
mkdir -p "$(dirname "$pack")"
mv "$work/pack" "$pack"
echo "$pack holds $((bytes / 1000000)) MB for $("$python" --version). Take it along with the checkout."
