PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest
# Narrows a suite to some tests: paths, node ids, or @FILE with one of those on each line.
TESTS ?=
# One more than two cores, since many tests spend their time waiting for a timeout.
WORKERS ?= 3
# With it, each of the tests' thousands of processes would compile torchcrew anew.
unexport PYTHONDONTWRITEBYTECODE

CUDA_TORCH ?= 2.14.1
CUDA_TORCHVISION ?= 0.29.1
CUDA_VENV := .venv-cuda
VISION := $(CUDA_VENV)/vision/site-packages
CUDA_STAMP := $(CUDA_VENV)/.torch-$(CUDA_TORCH)
CARD_VENV := .venv-card
CARD_PYTHON ?= $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
WHEELS ?= build/card-wheels
REPORT ?= build/card.json
SEEDS ?= 0:2000

.PHONY: demo lint bench card-wheels
.PHONY: test test-integration test-differential test-cluster test-cuda test-card test-versions test-long

demo: $(VENV)/.examples
	$(BIN)/torchcrew launch -n 2 examples/digits.py

test: $(VENV)/.test
	$(PYTEST) -n $(WORKERS) --dist loadfile -m "not integration and not cluster and not long" $(TESTS)

# Other people's frameworks, the trackers, the examples and the long runs. It downloads distilgpt2.
test-integration: $(VENV)/.dev
	$(PYTEST) -n 2 --dist loadfile -m "integration and not cluster and not long" $(TESTS)

# Generated training scripts on ranks, against one plain process. `make test` runs a few of them.
test-differential: $(VENV)/.test
	$(BIN)/python -m tests.differential $(SEEDS)

# Real Slurm, ssh and MPI on three hosts. It needs root on Debian and micromamba, and installs them.
test-cluster: $(VENV)/.dev
	$(PYTEST) -m "cluster and not long" $(TESTS)
	CLUSTER_SLURM=24.11 $(PYTEST) -m "each_slurm and not long" $(or $(TESTS),tests/cluster)

# test-card, on torch's CUDA build and stand-ins for the GPUs. It needs g++ 12, and 6 GB of disk.
test-cuda: $(CUDA_VENV)/.stand-ins $(CUDA_VENV)/wheels/python-version $(VISION)/torchvision
	PATH="$(CURDIR)/$(CUDA_VENV)/bin:$$PATH" $(MAKE) --no-print-directory test-card \
		PYTHON=$(CUDA_VENV)/bin/python WHEELS=$(CUDA_VENV)/wheels REPORT=build/stand-ins.json
	PYTHONPATH=$(CURDIR)/$(VISION) $(CARD_VENV)/bin/python -m pytest tests/corpus -k vision

# Checks and measurements on an NVIDIA card. It needs a PYTHON with torch, and card-wheels' folder.
test-card:
	rm -f $(REPORT)
	$(PYTHON) -m tests.gpu.offline install $(WHEELS) $(CARD_VENV)
	$(CARD_VENV)/bin/python -m tests.gpu.run $(REPORT) $(TESTS)

# What test-card needs besides torch. `make card-wheels CARD_PYTHON=3.12` is for another Python.
card-wheels:
	$(PYTHON) -m tests.gpu.offline gather $(WHEELS) $(CARD_PYTHON)

# `make test` on the oldest and the newest Python and torch, and one between. It needs micromamba.
test-versions:
	.ci/versions

# Each slower suite in full, and then the soaks, corpora and tables. It takes hours.
test-long: test-integration test-cluster test-cuda test-differential test-versions
	$(PYTEST) -m long
	CLUSTER_SLURM=24.11 $(PYTEST) -m cluster
	$(CARD_VENV)/bin/python -m pytest tests/gpu -m long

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

# The other two wheels hold headers that those of CUDA's runtime and of NCCL include.
$(CUDA_STAMP):
	$(PYTHON) -m venv --clear $(CUDA_VENV)
	$(CUDA_VENV)/bin/python -m pip install --quiet \
		torch==$(CUDA_TORCH) 'nvidia-cuda-crt==13.0.*' 'nvidia-cuda-cccl==13.0.*'
	touch $@

# It cannot be imported beside the CPU build of torch in .venv.
$(VISION)/torchvision: $(CUDA_STAMP)
	$(CUDA_VENV)/bin/python -m pip install --quiet --no-deps --upgrade --target $(VISION) \
		torchvision==$(CUDA_TORCHVISION)

$(CUDA_VENV)/.stand-ins: $(CUDA_STAMP) $(wildcard tests/gpu/stand_ins/*.* tests/gpu/stand_ins/nvidia-smi \
		tests/gpu/site_packages/*.*)
	$(CUDA_VENV)/bin/python -m tests.gpu.stand_ins.build
	touch $@

$(CUDA_VENV)/wheels/python-version: $(CUDA_STAMP) pyproject.toml tests/gpu/offline.py
	$(MAKE) --no-print-directory card-wheels PYTHON=$(CUDA_VENV)/bin/python WHEELS=$(@D)
