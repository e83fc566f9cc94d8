#!/bin/sh
# Fuzzes the native codec under ASan and UBSan: run.sh [SECONDS]. Needs clang with libFuzzer.
set -eu
cd "$(dirname "$0")/../.."
out=build/fuzz
mkdir -p $out/corpus
clang++ -std=c++17 -O1 -g -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
    tests/fuzz/codec.cpp kernels/json/reader.cpp -o $out/codec

echo '{"sequences": [[[0.25, -1e-3], [3, 0.12345678901234567]], [[1.5E+2, -0]]]}' >$out/corpus/plain
echo '{"tokens": [[1, 2.0]], "timespans": [null, [1]], "output_steps": "l\u0061st"}' >$out/corpus/tokens
echo '{"initial_states": [null, {"hidden": [[NaN]], "position": true}]}' >$out/corpus/states
echo '{"inputs": [{"data": [[1, 2], [3, -Infinity]], "shape": [2, 2]}]}' >$out/corpus/tensors
echo '{"initial_states": [{"position": 12}, {"position": 0}], "extra_inputs": {"a": [[1], {}]}}' >$out/corpus/counters
printf 'n:3;abc' >$out/corpus/head
$out/codec -max_total_time="${1:-600}" -max_len=512 -timeout=10 -artifact_prefix=$out/ -verbosity=0 -print_final_stats=1 $out/corpus
.venv/bin/python -m tests.fuzz.compare $out/corpus
