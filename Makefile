# Each target sets up what it needs in $(VENV). All it takes is Python 3.10 or later, and make.
# With ON=oldest, or the name of another file in .ci/versions, a target runs on those versions.
PYTHON ?= python3
VENV ?= .venv$(ON:%=-%)
BIN := $(VENV)/bin
COMPILERS := .venv-accelerators
TOOLS := .venv-tools
# Neighbouring tests share compiled programs, and worksteal keeps them in one process.
PYTEST := -m pytest -q -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-gate test-slow test-core test-training test-extras test-libraries \
	test-gymnax test-recipes test-accelerators test-all lint docs reference bench bench-loop \
	accelerator-report

demo: $(VENV)/has-demo
	$(BIN)/python examples/dqn.py

test: $(VENV)/has-test
	$(BIN)/python $(PYTEST) -m "not extras and not slow and not compilers"

# The slow tests that CI runs, and then some tests of exactness on fully optimized code.
test-gate: $(VENV)/has-test
	$(BIN)/python $(PYTEST) -m gate
	$(BIN)/python $(PYTEST) -m optimized --optimized

# JAX's transformations, hidden copies, shards, killed saves, huge buffers and long property tests.
test-slow: $(VENV)/has-test
	$(BIN)/python $(PYTEST) -m "slow and not extras"

# `test` and `test-slow` in one run, which is quicker than two.
test-core: $(VENV)/has-test
	$(BIN)/python $(PYTEST) -m "not extras and not compilers"

# The agent of `make demo` learns. It needs no environment library, so this runs on any version.
test-training: $(VENV)/has-test $(VENV)/has-demo
	$(BIN)/python $(PYTEST) tests/project/test_examples.py::test_dqn_solves_cartpole

# The adapters, datasets, examples and benchmarks. gymnax holds JAX back to an older version.
test-extras: $(addprefix $(VENV)/has-,test test-buckets examples brax datasets recipes benchmarks)
	$(BIN)/python $(PYTEST) -m extras

# Two parts of `test-extras` that can run on old versions.
test-libraries: $(addprefix $(VENV)/has-,test atari brax datasets recipes benchmarks)
	$(BIN)/python $(PYTEST) -m extras -k "not gymnax" --ignore tests/project

test-gymnax: $(VENV)/has-test $(VENV)/has-gymnax
	$(BIN)/python $(PYTEST) -m extras -k gymnax

# EnvPool, and the manual's recipes for other libraries. Their packages take over 2 GB.
test-recipes: $(addprefix $(VENV)/has-,test recipes heavy-recipes)
	$(BIN)/python $(PYTEST) -rs tests/envs/test_recipes.py tests/envs/test_envpool.py

# Compiles for an H100, and for a TPU if libtpu is installed there, with neither device. The
# variables keep libtpu from asking a cloud's metadata service what it runs on.
test-accelerators: $(COMPILERS)/has-compilers
	JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 TPU_ACCELERATOR_TYPE=v5litepod-4 \
		TPU_WORKER_HOSTNAMES=localhost TPU_LOG_DIR=disabled \
		$(COMPILERS)/bin/python $(PYTEST) -rs tests/compilers

# Everything but `test-recipes`. It takes hours on two cores.
test-all:
	set -e; for versions in oldest 0.4.38 0.6.2 newest; do \
		$(MAKE) test-core test-training ON=$$versions; \
	done
	$(MAKE) test-libraries ON=oldest
	$(MAKE) test-gymnax ON=0.6.2
	$(MAKE) test-extras test-accelerators

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# Builds the manual as a website in build/docs. A broken link fails the build.
docs: $(VENV)/has-docs
	$(BIN)/python -m mkdocs build --strict --config-file docs/site/mkdocs.yml

# Rewrites docs/api.md from the docstrings. Run it after you change a public docstring or signature.
reference: $(VENV)/has-test
	$(BIN)/python docs/site/reference.py

bench: $(VENV)/has-benchmarks
	$(BIN)/python -m benchmarks $(ONLY)

bench-loop: $(VENV)/has-loop-benchmarks
	$(BIN)/python -m benchmarks python_loop pools host

# Checks and times JAX's default device. JAX="jax[cuda13]" or JAX="jax[tpu]" installs that first.
accelerator-report: $(VENV)/has-test $(VENV)/has-benchmarks
	$(if $(JAX),$(INSTALL) "$(JAX)")
	$(BIN)/python -m benchmarks.report

$(VENV)/has-%: pyproject.toml $(ON:%=.ci/versions/%.txt) | $(BIN)/python
	$(INSTALL) --editable ".[$*]"
	@touch $@

ifdef ON
# uv finds or fetches the Python that the file's first line names. It also looks in pyenv's folders.
PYENV_ROOT ?= $(HOME)/.pyenv
UV := PATH="$$PATH$$(printf ':%s' "$(PYENV_ROOT)"/versions/3.*/bin)" $(TOOLS)/bin/uv --quiet
INSTALL := $(UV) pip install --python $(BIN)/python --constraints .ci/versions/$(ON).txt

$(BIN)/python: | .ci/versions/$(ON).txt $(TOOLS)/bin/uv
	$(UV) venv --python "$$(sed -n '1s/^# Python //p' .ci/versions/$(ON).txt)" $(VENV)

$(TOOLS)/bin/uv: | $(TOOLS)/bin/python
	$(TOOLS)/bin/python -m pip install --quiet uv
else
INSTALL := $(BIN)/python -m pip install --quiet
endif

$(if $(ON),,$(BIN)/python) $(COMPILERS)/bin/python $(TOOLS)/bin/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and \
		"jaxreplay needs Python 3.10 or later: try make PYTHON=python3.10")'
	$(PYTHON) -m venv $(@:/bin/python=)

$(COMPILERS)/has-compilers: pyproject.toml tests/compilers/requirements.txt | $(COMPILERS)/bin/python
	$(COMPILERS)/bin/python -m pip install --quiet --editable ".[test]" \
		--requirement tests/compilers/requirements.txt
	@touch $@

.NOTPARALLEL:
