PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n auto --dist worksteal

.PHONY: demo test test-all test-platforms lint bench gpu-check

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.test
	$(PYTEST) -m "not slow"

test-all: test $(VENV)/.bench
	$(PYTEST) -m slow
	tools/test_other_python.sh $(VENV)

# Other Pythons, ARM and Windows. It takes long, and is no part of CI.
test-platforms:
	$(PYTHON) tools/test_platforms.py $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.bench
	$(BIN)/python bench/run.py $(ARGS)
	$(if $(ARGS),,$(BIN)/python bench/run.py --set models)
	$(if $(ARGS),,$(BIN)/python bench/run.py --set other-models)
	$(if $(ARGS),,$(BIN)/python bench/stencil_loops.py)
	$(if $(ARGS),,$(BIN)/python bench/derivatives.py)
	$(if $(ARGS),,$(BIN)/python bench/loops.py)
	$(if $(ARGS),,$(BIN)/python bench/libraries.py)

# Uses the machine's own Python and CUDA packages, and installs nothing.
gpu-check:
	PYTHONPATH=$(CURDIR) $(PYTHON) bench/gpu_check.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra of setup.cfg.
$(VENV)/.%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e ".[$*]"
	touch $@
