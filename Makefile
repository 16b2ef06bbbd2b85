PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo docs test test-fast test-oldest models gpu

setup: .venv/installed

demo: setup
	$(BIN)/bridgelens run ownership

docs: setup
	$(BIN)/sphinx-build --fail-on-warning --quiet docs build/docs

test: setup docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 3 --dist loadfile --ignore tests/devices
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 3 -p stand_in tests/devices

# The engine and the probes on tiny models, without the longest cross-checks. It downloads nothing.
LONG := random_graphs finite_differences layer_kinds
test-fast: setup
	$(BIN)/ruff check .
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 3 --dist loadfile -m "not real" $(LONG:%=--ignore tests/core/test_%.py) tests/core tests/probes

# Tries every family of the installed transformers, and rewrites the table in docs/models.md.
models: setup
	$(BIN)/python tests/every_model.py

test-oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --constraint constraints-oldest.txt --editable ".[dev,ray]"
	OMP_NUM_THREADS=1 .venv-oldest/bin/pytest --numprocesses auto --maxprocesses 3 --dist loadfile

# `make gpu` installs nothing, so that it also runs on a machine with no package index. It uses the
# environment from `make setup` if there is one, and otherwise PYTHON.
ROWS ?= 100
GPU_PYTHON ?= $(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON))
NO_GPU := make gpu needs a CUDA GPU, but the PyTorch of $(GPU_PYTHON) finds none. Run it on a machine with a GPU and a CUDA build of PyTorch.
BENCHMARK := $(GPU_PYTHON) -m bridgelens.experiments.benchmarks --model random-qwen3-4b --device cuda --dtype bfloat16

gpu:
	@$(GPU_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("$(NO_GPU)")'
	$(GPU_PYTHON) -m pytest -m "not real" tests/core/test_devices.py tests/devices
	$(BENCHMARK) sample --rows $(ROWS)
	$(BENCHMARK) --repeats 1

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev,ray]"
	touch $@
