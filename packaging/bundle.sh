#!/usr/bin/env bash
# Builds llmdoctor with its own Python, as a folder that runs from anywhere. It needs micromamba.
set -euo pipefail
source=$(cd "$(dirname "$0")/.." && pwd)
target=$(realpath -m "${1:?the folder to create}")
if [ -e "$target" ] && [ ! -x "$target/bin/llmdoctor" ]; then
  echo "$target exists and is not a bundle, so it will not be replaced." >&2
  exit 2
fi
command -v micromamba >/dev/null || { echo "The bundle's Python comes from conda-forge: install micromamba." >&2; exit 2; }
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

create() { micromamba create --quiet --yes --channel conda-forge --override-channels --prefix "$@"; }
mkdir "$work/bundle"
create "$work/python" python=3.12
create "$work/packer" conda-pack pip python=3.12
"$work/packer/bin/conda-pack" --quiet --prefix "$work/python" --format no-archive --output "$work/bundle/python"

# Only wheels for an old glibc, whatever this machine has.
site=$work/bundle/python/lib/python3.12/site-packages
"$work/packer/bin/pip" wheel --quiet --no-deps --wheel-dir "$work" "$source"
"$work/packer/bin/pip" install --quiet --target "$site" --constraint "$source/constraints.txt" --only-binary :all: \
  --platform "manylinux_2_28_$(uname -m)" --platform "manylinux2014_$(uname -m)" --platform "manylinux2010_$(uname -m)" \
  "$work"/llmdoctor-*.whl
rm -rf "${site:?}"/bin "$site"/pip "$site"/pip-* "$work"/bundle/python/{include,share,conda-meta}
# It will be mounted read-only, and a copy changes the files' times.
"$work/bundle/python/bin/python3" -I -m compileall -qq -f --invalidation-mode unchecked-hash "$site/.." || true

install -D -m 755 "$source/packaging/llmdoctor" "$work/bundle/bin/llmdoctor"
chmod -R a+rX "$work/bundle"
rm -rf "$target"
mv "$work/bundle" "$target"
echo "Mount $target anywhere, and run its bin/llmdoctor."
