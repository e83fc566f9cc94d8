#!/bin/sh
# Builds the extension with ASan and UBSan, in a venv of its own, and runs the tests that reach it. Needs g++ on Linux.
set -eu
cd "$(dirname "$0")/.."
venv=build/sanitized
${PYTHON:-python3} -m venv $venv
$venv/bin/pip install --quiet 'pip>=25.1'
CXX=g++ $venv/bin/pip install --quiet --group test --config-settings cmake.define.RNNSERVE_SANITIZE=ON .

# Python is not built with ASan, so the runtime is preloaded; without libstdc++ beside it, exceptions abort.
# The test that is left out starts onnxruntime, whose limit on memory has no room for ASan's shadow.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
    ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc \
    $venv/bin/python -m pytest --capture=sys tests/backends/test_cpu.py tests/backends/test_fixed_point.py \
    tests/backends/test_graphs.py tests/model --ignore tests/model/test_feeding_back.py tests/serving/test_batcher.py \
    tests/api/test_graph_models.py tests/api/test_codec.py tests/api/test_infer.py \
    tests/api/test_forms.py "$@"
