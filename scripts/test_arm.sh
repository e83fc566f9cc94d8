#!/bin/sh
# Builds the extension for aarch64, and runs the kernels' tests under qemu, which shows numbers but neither speed nor
# ARM's memory ordering. Needs micromamba, and Debian's qemu-user and g++-aarch64-linux-gnu.
set -eu
cd "$(dirname "$0")/.."
build=$PWD/build/arm
pip=".venv/bin/python -m pip install --quiet --disable-pip-version-check --upgrade"

[ -d "$build/python" ] || CONDA_OVERRIDE_GLIBC=2.28 micromamba create --quiet --yes --prefix "$build/python" \
    --platform linux-aarch64 --override-channels --channel conda-forge --no-pyc python=3.11
.venv/bin/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' >"$build/needs.txt"
$pip --target "$build/packages" --python-version 3.11 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    --only-binary :all: --requirement "$build/needs.txt" pytest hypothesis
$pip --target "$build/tools" nanobind cmake

"$build/tools/cmake/data/bin/cmake" -S kernels -B "$build/cmake" --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
    -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
    "-DCMAKE_CROSSCOMPILING_EMULATOR=qemu-aarch64;-L;/usr/aarch64-linux-gnu" -DCMAKE_POLICY_DEFAULT_CMP0190=NEW \
    -DPython_EXECUTABLE="$build/python/bin/python3.11" -Dnanobind_DIR="$build/tools/nanobind/cmake"
make --silent -C "$build/cmake"
cp -r service/rnnserve "$build/packages"
cp "$build"/cmake/_native*.so "$build/packages/rnnserve"

PYTHONPATH=$build/packages qemu-aarch64 -L /usr/aarch64-linux-gnu "$build/python/bin/python3.11" -m pytest \
    tests/backends/test_cpu.py tests/backends/test_fixed_point.py "$@"
