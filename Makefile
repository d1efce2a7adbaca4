# Each target sets up what it needs in $(VENV). All it takes is Python 3.11 or later, and make.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow test-extras lint docs bench bench-loop

demo: $(VENV)/has-examples
	$(BIN)/python examples/dqn.py

test: $(VENV)/has-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 -m "not extras and not slow"

# JAX's transformations, hidden copies, shards, killed saves, huge buffers and long property tests.
test-slow: $(VENV)/has-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 -m slow

# The adapters, datasets, examples and benchmarks. gymnax holds JAX back to an older version.
test-extras: $(addprefix $(VENV)/has-,test examples brax datasets benchmarks)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 -m extras

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The manual and the API reference, as a site in build/docs. A broken link fails the build.
docs: $(VENV)/has-docs
	$(BIN)/python -m mkdocs build --strict --config-file docs/site/mkdocs.yml

bench: $(VENV)/has-benchmarks
	$(BIN)/python -m benchmarks $(ONLY)

bench-loop: $(VENV)/has-loop-benchmarks
	$(BIN)/python -m benchmarks python_loop

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"jaxreplay needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@

.NOTPARALLEL:
