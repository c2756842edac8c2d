PYTHON ?= $(shell python3.14 -c '' 2>/dev/null && echo python3.14 || echo python3)
VENV ?= .venv
PYTEST_ARGS ?=
FUZZ_ARGS ?=

# Compiling modules as they are imported takes far less time than compiling all that pip installs.
unexport PYTHONDONTWRITEBYTECODE
PIP = $(VENV)/bin/python -m pip install --quiet --no-compile
PARALLEL_PYTEST = OPENBLAS_NUM_THREADS=1 $(VENV)/bin/python -m pytest --numprocesses=auto --maxprocesses=4

.PHONY: test test-slow test-services demo lint fuzz manual examples pages

test: $(VENV)/.installed-test
	$(PARALLEL_PYTEST) $(PYTEST_ARGS)

test-slow: $(VENV)/.installed-test
	$(PARALLEL_PYTEST) -m 'slow and not services' $(PYTEST_ARGS)

# Needs root, and the programs that .ci/run installs.
test-services: $(VENV)/.installed-services $(VENV)/.sgkit $(VENV)/operator
	DASK_OPERATOR=$(VENV)/operator $(VENV)/bin/python -m pytest -m services $(PYTEST_ARGS)

# Kernels with checked bounds need a cache of their own.
fuzz: $(VENV)/.installed-test
	NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=$(VENV)/checked $(VENV)/bin/python tests/fuzzing.py $(FUZZ_ARGS)

manual:
	$(MAKE) --jobs=2 examples pages

examples: $(VENV)/.installed-manual
	$(VENV)/bin/python docs/run_examples.py

pages: $(VENV)/.installed-manual $(VENV)/.sgkit
	$(VENV)/bin/sphinx-build --quiet --fail-on-warning docs build/manual

demo: $(VENV)/.installed
	$(VENV)/bin/daskgen demo -o demo-output --overwrite

lint: $(VENV)/.installed-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy daskgen benchmarks deploy docs
	$(VENV)/bin/lint-imports

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14))' \
		|| { echo 'daskgen needs Python 3.14 or later. Try: make PYTHON=python3.14' >&2; exit 1; }
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

# sgkit's version caps cannot be met on Python 3.14. The `sgkit` extra holds its dependencies.
$(VENV)/.sgkit: | $(VENV)/pyvenv.cfg
	$(PIP) --no-deps sgkit
	touch $@

# Only its resource definitions are used.
$(VENV)/operator: | $(VENV)/pyvenv.cfg
	$(PIP) --no-deps --target $@ dask-kubernetes

$(VENV)/.installed: pyproject.toml | $(VENV)/pyvenv.cfg
	$(PIP) --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(PIP) --editable '.[$*]'
	touch $@
