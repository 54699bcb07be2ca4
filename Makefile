PYTHON ?= python3
BIN := .venv/bin
MARKERS := not slow
CUDA := $(shell nvidia-smi >/dev/null 2>&1 && echo "[cuda]")

.PHONY: install install-dev demo test test-all

install: .venv/installed
install-dev: .venv/installed-dev

.venv/installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".$(CUDA)"
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/python launch.py --config=configs/cgan.py

test: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/pytest -n 2 --dist=loadfile --no-loadscope-reorder -m "$(MARKERS)"

test-all: MARKERS :=
test-all: test
