PYTHON ?= python3
# End-to-end tests mostly wait, so more workers than cores pays.
WORKERS ?= 4
PYTEST_ARGS ?=

VENV := .venv
BIN := $(VENV)/bin
TEST_ENV := $(VENV)/.test-installed

.PHONY: test lint venv system-packages

test: lint system-packages
	$(BIN)/pytest -n $(WORKERS) $(PYTEST_ARGS)

lint: $(TEST_ENV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

venv: $(TEST_ENV)

system-packages:
	tests/harness/install-packages.sh

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(TEST_ENV): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e '.[test,demo]'
	touch $@
