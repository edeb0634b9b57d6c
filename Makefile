# onnxruntime, which the tests need, has no build for 3.15 yet.
PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
BIN := .venv/bin

.PHONY: demo test lint benchmark-setup

demo: .venv/installed
	$(BIN)/queuepretrain demo

# Tiny models gain little from threads, so each core runs tests of its own. The tests start many processes,
# and where Python may not write bytecode each would compile the package again.
test: lint
	$(BIN)/python -m compileall -q queuepretrain
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmark-setup: .venv/installed
	$(BIN)/pip install --quiet -e ".[benchmark]"

.venv/installed: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/installed-dev: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e ".[dev]"
	touch .venv/installed $@
