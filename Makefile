PYTHON ?= python3
PYTHON_3_12 ?= env PYENV_VERSION=3.12 python3.12
VENV ?= .venv
EXTRAS ?= dev,gymnax
MARKS ?= not slow and not release
BIN = $(VENV)/bin
# The two workers' BLAS threads would spin against each other, and slow some tests twentyfold.
PYTEST = OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile
.PHONY: test test-slow test-release test-newest test-oldest pytest docs reproduce studies deep-studies benchmark gpu-compile gpu-check notebooks

test: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(PYTEST) -m "$(MARKS)" --quick-compiler

test-slow: $(VENV)/installed
	$(PYTEST) -m slow --quick-compiler

test-release: $(VENV)/installed
	$(PYTEST) -m release --quick-compiler

# gymnax holds jax back, so the newest jax is tested without it.
test-newest:
	$(MAKE) pytest PYTHON="$(PYTHON_3_12)" VENV=.venv-newest EXTRAS=dev

# Every dependency at its declared lower bound. They warn of what their own dependencies dropped.
test-oldest:
	mkdir -p .venv-oldest
	sed -n 's/.*"\([a-z][a-z0-9]*\)[][a-z0-9]*>=\([0-9.]*\)".*/\1==\2/p' pyproject.toml > .venv-oldest/pins.txt
	$(MAKE) pytest VENV=.venv-oldest PINS=.venv-oldest/pins.txt OPTIONS="--quick-compiler -W ignore::DeprecationWarning"

pytest: $(VENV)/installed
	$(PYTEST) -m "$(MARKS)" $(OPTIONS) $(TESTS)

docs: $(VENV)/installed
	$(BIN)/mkdocs build --strict

reproduce: $(VENV)/installed
	$(BIN)/python -m experiments.thesis
	$(BIN)/python -m experiments.boyan
	$(BIN)/python -m experiments.baird

studies: $(VENV)/installed
	for study in tdrc collision rooms leaderboard own_rules mountain_car frozen_lake critics; do \
		$(BIN)/python -m experiments.$$study || exit; done

deep-studies: $(VENV)/installed
	for study in layer_norm target_period deep_control breakout memory gradient_ppo; do \
		$(BIN)/python -m experiments.$$study || exit; done

benchmark: $(VENV)/installed
	$(BIN)/python -m experiments.benchmark

# Compiles for an H100 without one.
gpu-compile: $(VENV)/installed
	$(BIN)/python -m experiments.gpu_compile

# With a Python that has the extra `cuda`. It installs nothing, and so needs no network.
gpu-check:
	$(PYTHON) -m experiments.gpu_check

notebooks: $(VENV)/installed
	PATH="$(abspath $(BIN)):$$PATH" jupyter execute --inplace notebooks/*.ipynb

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python $(PINS:%=--constraint %) --editable ".[$(EXTRAS)]" $(MORE)
	touch $@
