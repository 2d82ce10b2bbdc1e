# Each target but gpu-check makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(shell find csrc -type f) pyproject.toml
# The tests' ops are tiny, and on a busy machine more threads only wait for each other.
PYTEST := CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest -q

.PHONY: demo test test-slow lint benchmark gpu-check

# The budget is too small for the model, so most of it streams from disk.
demo: $(VENV)/.package
	$(BIN)/torch-tiers run HuggingFaceTB/SmolLM2-135M-Instruct --format q4 --ram 112MiB \
		--max-new-tokens 64 --prompt "Why is the sky blue?"

test: $(VENV)/.package $(VENV)/.dev
	$(PYTEST) -n 2 --dist loadfile

# Huge models, sanitizers, emulation and endurance.
test-slow: $(VENV)/.package $(VENV)/.dev
	$(BIN)/pip install -q -r requirements-slow.txt
	$(PYTEST) -m slow

lint: $(VENV)/.package $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.package $(VENV)/.dev
	$(BIN)/python benchmarks/inference.py

# It takes the packages that $(PYTHON) has, and installs nothing. STEPS may name some steps,
# FOLDER gets the report and the logs, and LIBRARY is a native library that is already built.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(STEPS) $(if $(FOLDER),--folder "$(FOLDER)") \
		$(if $(LIBRARY),--library "$(LIBRARY)")

$(VENV)/.base: requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -r requirements.txt
	touch $@

$(VENV)/.dev: $(VENV)/.base requirements-dev.txt
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@

$(VENV)/.package: $(VENV)/.base $(NATIVE)
	$(BIN)/pip install -q --no-deps -e .
	touch $@
