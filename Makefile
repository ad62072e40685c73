VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
EXTRAS := $(VENV)/.extras
OUT ?= out/quickstart

.PHONY: quickstart install test test-slow lint docs

quickstart: $(INSTALLED)
	$(BIN)/attnres sweep quickstart --out "$(OUT)"

install: $(INSTALLED)

test: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow"

test-slow: $(EXTRAS)
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

docs: $(INSTALLED)
	$(BIN)/python scripts/settings_reference.py > docs/settings.md

$(INSTALLED): requirements.txt pyproject.toml
	@PYTHON="$(PYTHON)" sh scripts/make-venv.sh $(VENV)
	$(BIN)/python -m pip install --quiet -r requirements.txt
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	@touch $@

$(EXTRAS): $(INSTALLED) requirements-extras.txt
	$(BIN)/python -m pip install --quiet -r requirements.txt -r requirements-extras.txt
	@touch $@
