PYTHON ?= python3
BIN = .venv/bin
INSTALL = $(BIN)/python -m pip install --quiet --constraint requirements.txt --editable

.PHONY: run test lint

# A run that is already there is resumed, never replaced.
run: .venv/.installed
	$(BIN)/modelgrad train Pendulum-v1 --steps 600 --out runs/pendulum --resume
	$(BIN)/modelgrad evaluate runs/pendulum

test: .venv/.installed-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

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
