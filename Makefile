PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
WAYS ?= app workers
KERNELS := $(shell find kernels -type f)
# Many containers set it. The tests start hundreds of processes, and each would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-ways test-browser test-clients test-cuda test-export test-lowest test-sanitized test-arm lint fixtures bench bench-gpu soak fuzz

run: .venv/installed
	$(BIN)/rnnserve serve

test: .venv/group-test
	$(BIN)/python -m pytest -n 2 --dist loadfile --ignore tests/cuda --ignore tests/other_clients --ignore tests/browser --ignore tests/export

test-ways: .venv/group-test
	for way in $(WAYS); do \
		RNNSERVE_TEST_WAY=$$way $(BIN)/python -m pytest -n 2 --dist loadfile tests/api tests/serving/test_versions.py || exit 1; done

test-browser: .venv/group-test .venv/group-test-browser
	$(BIN)/python -m pytest -n 2 --dist loadfile tests/browser

test-clients: .venv/group-test .venv-clients/installed
	$(BIN)/python -m pytest tests/other_clients

test-export: .venv/group-test .venv/group-test-export
	$(BIN)/python -m pytest -n 2 tests/export

test-lowest:
	scripts/test_lowest.sh

test-cuda: .venv/group-test .venv/group-test-cuda $(if $(shell command -v nvidia-smi),.venv/group-test-gpu)
	$(BIN)/python -m pytest -n 2 tests/cuda
	$(if $(shell command -v nvidia-smi),$(BIN)/python -m pytest -n 2 -m gpu tests/cuda)

test-arm: .venv/created
	scripts/test_arm.sh

test-sanitized:
	scripts/test_sanitized.sh

lint: .venv/group-test .venv/group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/python -m pytest -q tests/lint/check_types.py

fixtures:
	tests/fixtures/burn/make.sh

bench: .venv/group-test
	$(BIN)/python -m benchmarks

bench-gpu: .venv/group-test .venv/group-test-cuda .venv/group-test-gpu .venv/group-bench-gpu
	$(BIN)/python -m benchmarks.gpu

soak: .venv/group-test .venv/group-soak
	$(BIN)/python -m pytest -s --show-capture=no --tb=short tests/soak/soak_*.py

fuzz: .venv/group-test
	tests/fuzz/run.sh

.venv/created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || \
		{ echo "rnnserve needs Python 3.11 or later: install one, and name it with make PYTHON=python3.12."; exit 1; }
	@$(PYTHON) -c 'import ensurepip, os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null || \
		{ echo "rnnserve needs Python's headers and venv module: install python3-dev and python3-venv."; exit 1; }
	$(PYTHON) -m venv .venv
	$(PIP) 'pip>=25.1'
	@touch $@

.venv/installed: pyproject.toml $(KERNELS) | compiler .venv/created
	$(PIP) --editable '.[grpc,keras,onnxruntime,remote,tables,valkey]'
	@touch $@

.venv/group-%: pyproject.toml | .venv/installed
	$(PIP) --group $*
	@touch $@

# pip takes minutes over torch's gigabytes.
.venv/group-test-export: pyproject.toml | .venv/installed
	$(PIP) uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --group test-export
	@touch $@

.venv-clients/installed: pyproject.toml | .venv/created
	$(PYTHON) -m venv --without-pip .venv-clients
	$(BIN)/python -m pip --python .venv-clients install --quiet --no-compile --group test-clients
	@touch $@

.PHONY: compiler
compiler:
	@command -v $(firstword $(CXX)) >/dev/null || command -v c++ >/dev/null || command -v clang++ >/dev/null || \
		{ echo "rnnserve needs a C++ compiler: install g++ or clang (on macOS, run xcode-select --install)."; exit 1; }
