PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint benchmark-setup

demo: .venv/installed
	$(BIN)/queuepretrain demo

test: lint
	$(BIN)/pytest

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
