# `make train` and `make test` do all the set-up. PYTHON must be 3.11 or later.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
SBX_VENV := .venv-sbx
SETUP := pyproject.toml setup.py constraints.txt
# The tests start many processes, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
# With --no-compile, only the modules that are used get compiled.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable
# What `make benchmark` runs, for hours. `make benchmark SUITES=speed` runs one.
SUITES := speed off_policy_speed search_speed replay_size collection learning muzero atari epoch_speed \
	supervised scaling probes sweeps examples hypernetwork segmentation graph_scaling

.PHONY: train test test-all conformance gpu-check lint reference benchmark sbx

train: $(VENV)/.installed-render,report
	$(BIN)/python -m alf_like.bin.train --gin_file ppo_cart_pole

# One process more than there are cores, since many tests wait for processes of their own.
test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --numprocesses 3 --dist worksteal -q -m "not slow"

test-all: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --numprocesses 3 --dist worksteal -q

conformance: $(VENV)/.installed-dev
	PYTHONPATH=tests/support $(BIN)/python -m conformance

gpu-check: $(VENV)/.installed-test,digits,segmentation
	$(BIN)/python -m benchmarks gpu_check

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(VENV)/.installed-dev
	$(BIN)/python docs/make_reference.py > docs/reference/gin_names.md

benchmark: $(VENV)/.installed-benchmark sbx
	$(BIN)/python -m pip install --quiet --no-deps mlxtend==0.25.0 scattertext==0.2.2 stardist==0.9.2
	failed=0; for suite in $(SUITES); do $(BIN)/python -m benchmarks $$suite || failed=1; done; \
	$(BIN)/python -m benchmarks docs && exit $$failed

sbx: $(SBX_VENV)/.installed

$(SBX_VENV)/.installed: benchmarks/peers/requirements-sbx.txt constraints.txt
	$(PYTHON) -m venv $(SBX_VENV)
	$(SBX_VENV)/bin/python -m pip install --quiet --constraint constraints.txt --requirement $<
	@touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-%: $(SETUP) | $(BIN)/python
	@echo "Installing alf_like[$*] into $(VENV). The first time takes a few minutes."
	$(INSTALL) ".[$*]"
	@touch $@
