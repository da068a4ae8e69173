PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest

.PHONY: soak demo test test-integration test-cluster test-versions lint bench

demo: $(VENV)/.examples
	$(BIN)/torchcrew launch -n 2 examples/digits.py

test: $(VENV)/.test
	$(PYTEST) -n 2 --dist loadfile -m "not integration and not cluster"

# Other people's frameworks, the trackers, the examples and the long runs. It downloads distilgpt2.
test-integration: $(VENV)/.dev
	$(PYTEST) -n 2 --dist loadfile -m "integration and not cluster"

# Real Slurm, ssh and MPI on three hosts. It needs root on Debian, and installs their packages.
test-cluster: $(VENV)/.dev
	$(PYTEST) -m cluster

# The oldest and the newest Python and torch, and one between. It needs micromamba.
test-versions:
	.ci/versions

# 200 cold launches in a row.
soak: $(VENV)/.test
	$(PYTEST) tests/launch/soak.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rewrites the figures in docs/performance.md. `make bench ONLY="launch ddp"` does some of them.
bench: $(VENV)/.dev
	$(BIN)/python benchmarks/report.py $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.examples $(VENV)/.test $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[$*]'
	touch $@
