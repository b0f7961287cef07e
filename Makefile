PYTHON ?= python3
# End-to-end tests mostly wait, so more workers than cores pays.
WORKERS ?= 6
PYTEST_ARGS ?=
DEMO_ARGS ?=
BENCH_ARGS ?=
BENCH ?= imports submit crowd watch watch_clouds deferred
CHAOS_ARGS ?=

# uv compiles nothing, so without a cache every process would compile Airflow anew.
unexport PYTHONDONTWRITEBYTECODE

VENV := .venv
BIN := $(VENV)/bin
SITE_PACKAGES := $(VENV)/lib/python*/site-packages
DEMO_ENV := $(VENV)/.demo-installed
TEST_ENV := $(VENV)/.test-installed

.PHONY: test demo bench chaos smoke stack-test screenshots lint venv system-packages

test:
	$(MAKE) -j2 lint system-packages
	cp tests/harness/rare_collections.pth $(SITE_PACKAGES)
	$(BIN)/pytest -n $(WORKERS) $(PYTEST_ARGS)

demo: $(DEMO_ENV)
	@$(BIN)/python dags_examples/run_demo.py $(DEMO_ARGS)

# It measures Python as users have it, without the tests' setting for the garbage collector.
bench: $(TEST_ENV) system-packages
	rm -f $(SITE_PACKAGES)/rare_collections.pth
	for name in $(BENCH); do PYTHONPATH=tests $(BIN)/python benchmarks/$$name.py $(BENCH_ARGS) || exit; done

chaos: $(TEST_ENV) system-packages
	PYTHONPATH=tests $(BIN)/python -m chaos $(CHAOS_ARGS)

smoke: $(TEST_ENV)
	$(BIN)/python tests/smoke.py $(CONNECTION)

stack-test: $(TEST_ENV) system-packages
	tests/stack/run.sh

screenshots: $(TEST_ENV) system-packages
	PYTHONPATH=tests $(BIN)/python tests/ui/screenshots.py

lint: $(TEST_ENV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

venv: $(TEST_ENV)

system-packages:
	tests/harness/install-packages.sh
	tests/harness/install-from-conda.sh seaweedfs 4.18 weed
	tests/harness/install-from-conda.sh apptainer 1.4.5 apptainer
	tests/harness/install-launchers.sh

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(DEMO_ENV): pyproject.toml | $(BIN)/python
	@echo "Installing Airflow and PyTorch into $(VENV). The first time takes a few minutes."
	$(BIN)/python -m pip install --quiet -e '.[demo]'
	@touch $@

# pip spends minutes on matching boto3 to aiobotocore, so uv resolves. pip goes first for PyTorch, since
# only pip honours a machine's own build of it.
$(TEST_ENV): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv torch==2.13.0
	$(BIN)/uv pip install --quiet --native-tls --python $(BIN)/python -e '.[test,demo]'
	touch $@ $(DEMO_ENV)
