PYTHON ?= python$(shell cat .python-version)
BIN = .venv/bin
INSTALL = $(BIN)/python -m pip install --quiet --constraint requirements.txt --editable
CORE = agent as_env cli compute envs export resume runs tables_reading tables_time tables_writing vector

.PHONY: run test test-lowest lint

# A run that is already there is resumed, never replaced.
run: .venv/.installed
	$(BIN)/modelgrad train Pendulum-v1 --steps 600 --out runs/pendulum --resume
	$(BIN)/modelgrad evaluate runs/pendulum

test: .venv/.installed-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

# A core of the tests, with the lowest declared versions ahead of the installed ones.
test-lowest: .venv/lowest/.installed
	PYTHONPATH=$(CURDIR)/.venv/lowest NUMBA_CACHE_DIR=$(CURDIR)/.venv/lowest/kernels \
		$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(CORE:%=tests/test_%.py)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml requirements.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

.venv/.installed-dev: pyproject.toml requirements.txt | $(BIN)/pip
	$(INSTALL) ".[all,dev]"
	touch $@ .venv/.installed

.venv/lowest/.installed: .ci/lowest.py .venv/.installed-dev
	rm -rf .venv/lowest
	$(BIN)/python -m pip install --quiet --no-warn-conflicts --target .venv/lowest $$($(BIN)/python .ci/lowest.py)
	touch $@
