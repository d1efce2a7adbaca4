# Each target sets up what it needs in $(VENV). All it takes is Python 3.11 or later, and make.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
COMPILERS := .venv-accelerators
# Neighbouring tests share compiled programs, and worksteal keeps them in one process.
PYTEST := -m pytest -q -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-slow test-extras test-recipes test-core test-fragile test-accelerators lint docs bench bench-loop

demo: $(VENV)/has-examples
	$(BIN)/python examples/dqn.py

test: $(VENV)/has-test
	$(BIN)/python $(PYTEST) -m "not extras and not slow and not compilers"

# JAX's transformations, hidden copies, shards, killed saves, huge buffers and long property tests.
test-slow: $(VENV)/has-test
	$(BIN)/python $(PYTEST) -m slow

# `test` and `test-slow` in one run, which is quicker than two.
test-core: $(VENV)/has-test
	$(BIN)/python $(PYTEST) -m "not extras and not compilers"

# What a new JAX is likeliest to break: steps that must copy nothing, and shards.
test-fragile: $(VENV)/has-test
	$(BIN)/python $(PYTEST) -m "not extras and not compilers" -k "in_place or shard"

# The adapters, datasets, examples and benchmarks. gymnax holds JAX back to an older version.
test-extras: $(addprefix $(VENV)/has-,test examples brax datasets recipes benchmarks)
	$(BIN)/python $(PYTEST) -m extras

# The manual's recipes for other libraries' environments. Their packages take 2 GB.
test-recipes: $(addprefix $(VENV)/has-,test recipes heavy-recipes)
	$(BIN)/python $(PYTEST) -rs tests/envs/test_recipes.py

# Compiles for an H100, and for a TPU if libtpu is installed there, with neither device. The
# variables keep libtpu from asking a cloud's metadata service what it runs on.
test-accelerators: $(COMPILERS)/has-compilers
	JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 TPU_ACCELERATOR_TYPE=v5litepod-4 \
		TPU_WORKER_HOSTNAMES=localhost TPU_LOG_DIR=disabled \
		$(COMPILERS)/bin/python $(PYTEST) -rs tests/compilers

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# The manual and the API reference, as a site in build/docs. A broken link fails the build.
docs: $(VENV)/has-docs
	$(BIN)/python -m mkdocs build --strict --config-file docs/site/mkdocs.yml

bench: $(VENV)/has-benchmarks
	$(BIN)/python -m benchmarks $(ONLY)

bench-loop: $(VENV)/has-loop-benchmarks
	$(BIN)/python -m benchmarks python_loop

$(BIN)/pip $(COMPILERS)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"jaxreplay needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(@:/bin/pip=)

$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@

$(COMPILERS)/has-compilers: pyproject.toml tests/compilers/requirements.txt | $(COMPILERS)/bin/pip
	$(COMPILERS)/bin/python -m pip install --quiet --editable ".[test]" \
		--requirement tests/compilers/requirements.txt
	@touch $@

.NOTPARALLEL:
