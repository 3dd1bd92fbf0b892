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
	$(BIN)/python benchmarks/gpu_check.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(VENV)/.installed-dev
	$(BIN)/python docs/make_reference.py > docs/reference/gin_names.md

benchmark: $(VENV)/.installed-benchmark sbx
	$(BIN)/python benchmarks/speed.py --output runs/speed.json
	$(BIN)/python benchmarks/plot.py runs/speed.json runs/speed.png
	$(BIN)/python benchmarks/off_policy_speed.py
	$(BIN)/python benchmarks/search_speed.py
	$(BIN)/python benchmarks/replay_size.py
	$(BIN)/python benchmarks/collection.py
	$(BIN)/python benchmarks/learning.py
	$(BIN)/python benchmarks/muzero.py
	$(BIN)/python benchmarks/atari.py
	$(BIN)/python -m pip install --quiet --no-deps mlxtend==0.25.0 scattertext==0.2.2 stardist==0.9.2
	$(BIN)/python benchmarks/epoch_speed.py
	$(BIN)/python benchmarks/supervised.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/probes.py
	$(BIN)/python benchmarks/sweeps.py
	$(BIN)/python benchmarks/examples.py
	$(BIN)/python benchmarks/hypernetwork.py
	$(BIN)/python benchmarks/segmentation.py
	$(BIN)/python benchmarks/graph_scaling.py

sbx: $(SBX_VENV)/.installed

$(SBX_VENV)/.installed: benchmarks/requirements-sbx.txt constraints.txt
	$(PYTHON) -m venv $(SBX_VENV)
	$(SBX_VENV)/bin/python -m pip install --quiet --constraint constraints.txt --requirement $<
	@touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-%: $(SETUP) | $(BIN)/python
	@echo "Installing alf_like[$*] into $(VENV). The first time takes a few minutes."
	$(INSTALL) ".[$*]"
	@touch $@
