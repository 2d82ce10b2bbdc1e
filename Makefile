# Each target but gpu-check makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(shell find csrc -type f) pyproject.toml
# The tests' ops are tiny, and on a busy machine more threads only wait for each other.
PYTEST := CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest -q

# What zig calls each platform of `make wheels`, and its wheel's tag.
PLATFORMS ?= linux linux-arm windows macos
linux := x86_64-linux-gnu.2.28 manylinux_2_28_x86_64
linux-arm := aarch64-linux-gnu.2.28 manylinux_2_28_aarch64
windows := x86_64-windows-gnu win_amd64
macos := aarch64-macos.14.0 macosx_14_0_arm64
TOOLS ?= .venv-wheels
DIST ?= dist

.PHONY: demo test test-slow test-windows lint benchmark gpu-check wheels

# The budget is too small for the model, so most of it streams from disk.
demo: $(VENV)/.package
	$(BIN)/torch-tiers run HuggingFaceTB/SmolLM2-135M-Instruct --format q4 --ram 112MiB \
		--max-new-tokens 64 --prompt "Why is the sky blue?"

test: $(VENV)/.package $(VENV)/.dev
	$(PYTEST) -n 2 --dist loadfile

# Huge models, sanitizers, emulation and endurance.
test-slow: $(VENV)/.package $(VENV)/.dev
	$(BIN)/pip install -q -r requirements-slow.txt
	$(PYTEST) -m slow -n 2 --dist loadfile

# Windows' own Python and torch under Wine, on the Windows wheel. TESTS may name some tests.
test-windows: $(VENV)/.package $(VENV)/.dev wheel-windows
	$(BIN)/python tests/windows/run_under_wine.py $(DIST)/*win_amd64.whl $(TESTS)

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

wheels: $(addprefix wheel-,$(PLATFORMS))

wheel-%: $(TOOLS)/.tools
	$(if $($*),,$(error The platforms are linux, linux-arm, windows and macos, and not $*))
	rm -f "$(DIST)"/torch_tiers-*-$(word 2,$($*)).whl
	TT_ZIG="$$($(TOOLS)/bin/python -c 'import ziglang; print(*ziglang.__path__)')/zig" \
	TT_ZIG_TARGET=$(word 1,$($*)) $(TOOLS)/bin/python -m build --wheel --no-isolation \
		--outdir "$(DIST)" -C build-dir=build/wheels/$* -C wheel.tags=py3-none-$(word 2,$($*)) \
		-C cmake.toolchain-file="$(CURDIR)/csrc/zig.cmake" -C install.strip=false

$(TOOLS)/.tools: requirements-wheels.txt
	$(PYTHON) -m venv $(TOOLS)
	$(TOOLS)/bin/pip install -q -r requirements-wheels.txt
	touch $@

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
