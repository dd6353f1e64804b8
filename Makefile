PYTHON ?= python3
BIN := .venv/bin

# Compiling every module of torch and transformers would take longer than the rest of the install. Python compiles those
# that are used, and must be let keep them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-gpu lint install

demo: install
	$(BIN)/python examples/payments.py

# Most tests are bound by Python, so two processes of one thread beat one of two.
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist worksteal

test: install
	$(PYTEST)

test-quick: install
	$(PYTEST) -m "not slow and not real_model"

test-gpu: install
	SUREFOOT_TEST_GPU=1 $(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers auto -p surefoot
	$(BIN)/lint-imports

install: .venv/installed

# The tests compare heads with their makers' code. Its pins conflict with ours, and the parts in use need nothing more.
ORACLES := dflash speculators

# The install compiles the kernels, so it runs again when they change.
.venv/installed: pyproject.toml setup.py constraints.txt $(wildcard kernels/cpu/src/*)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt torch
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --no-deps $(ORACLES)
	touch $@
