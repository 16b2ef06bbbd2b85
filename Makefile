PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test test-oldest gpu

setup: .venv/installed

demo: setup
	$(BIN)/bridgelens run ownership

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 3 --dist loadfile

test-oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --constraint constraints-oldest.txt --editable ".[dev,ray]"
	OMP_NUM_THREADS=1 .venv-oldest/bin/pytest --numprocesses auto --maxprocesses 3 --dist loadfile

GPU := $(BIN)/python -m bridgelens.experiments.benchmarks --model random-qwen3-4b --device cuda --dtype bfloat16

gpu: setup
	$(GPU) sample --rows 100
	$(BIN)/pytest tests/core/test_devices.py
	$(GPU) batch questions decoding forks growth ring --repeats 1

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev,ray]"
	touch $@
