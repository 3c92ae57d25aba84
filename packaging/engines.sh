#!/usr/bin/env bash
# Installs the real engines that `make test-engines` asks, each in an environment of its own under the given folder.
set -euo pipefail
mkdir -p "$1"
cd "$1"

if [ ! -x uv/bin/uv ]; then
  python3 -m venv uv
  uv/bin/pip install --quiet uv
fi

install() {
  local name=$1
  shift
  [ ! -e "$name/.installed" ] || return 0
  [ -d "$name" ] || uv/bin/uv venv --quiet --python 3.11 "$name"
  # A dry run writes no bytecode, and without any an engine takes several times as long to import.
  uv/bin/uv pip install --quiet --compile-bytecode --python "$name/bin/python" "$@"
  touch "$name/.installed"
}

install vllm-0.11.0 vllm==0.11.0 'transformers<5'
install vllm-0.19.0 vllm==0.19.0
install vllm-0.28.0 vllm==0.28.0
install vllm-0.35.0 vllm==0.35.0
install vllm-0.36.0 vllm==0.36.0

# Not every index has the kernel packages that SGLang pins. A dry run launches no kernel, so any release of them does.
printf '%s\n' sglang-kernel sgl-deep-ep sgl-deep-gemm sgl-flash-mla tml-renderers nccl-extensions \
  "sgl-fa3; sys_platform == 'none'" "sgl-deepseek-recipe; sys_platform == 'none'" >sglang-overrides.txt
install sglang-1.0.1 --prerelease=allow --overrides sglang-overrides.txt sglang==1.0.1
