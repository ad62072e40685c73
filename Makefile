VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
EXTRAS := $(VENV)/.extras
OUT ?= out/quickstart

.PHONY: quickstart install test test-slow lint docs

# These runs spend far longer compiling than training, so unoptimised code ends sooner. Do not do this in a real study.
quickstart: $(INSTALLED)
	XLA_FLAGS="--xla_backend_optimization_level=0 $$XLA_FLAGS" $(BIN)/attnres sweep quickstart --out "$(OUT)"

install: $(INSTALLED)

test: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow"

test-slow: $(EXTRAS)
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow -rfEs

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

# Some package mirrors do not carry libtpu, which must not keep the other slow tests from running.
$(EXTRAS): $(INSTALLED) requirements-extras.txt requirements-tpu.txt
	$(BIN)/python -m pip install --quiet -r requirements.txt -r requirements-extras.txt
	$(BIN)/python -m pip install --quiet -r requirements-tpu.txt \
		|| echo "warning: libtpu could not be installed, so the tests that compile for a TPU will be skipped."
	@touch $@
