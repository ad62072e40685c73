VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
EXTRAS := $(VENV)/.extras
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python
PYTEST := $(BIN)/python -m pytest --dist worksteal --durations 25
# With --quiet, MkDocs would drop the warnings on which a strict build fails.
BUILD_SITE := NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict
OUT ?= out/quickstart

.PHONY: quickstart install test test-slow lint docs

quickstart: $(INSTALLED)
	$(BIN)/attnres sweep quickstart --out "$(OUT)"

install: $(INSTALLED)

test: $(INSTALLED)
	$(PYTEST) -n 2 -m "not slow" --junitxml build/tests-quick.xml

# Many slow tests wait for Slurm, a lease or a signal, so it takes three processes to keep two cores busy.
test-slow: $(EXTRAS)
	$(PYTEST) -n 3 -m slow -rfEs --junitxml build/tests-slow.xml

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/python scripts/import_cycles.py
	$(BIN)/mypy
	$(BIN)/python -m scripts.docs --check
	$(BIN)/python -m scripts.results_tables --check
	$(BUILD_SITE)

docs: $(INSTALLED)
	$(BIN)/python -m scripts.docs
	$(BIN)/python -m scripts.results_tables
	$(BUILD_SITE)

$(INSTALLED): requirements.txt pyproject.toml
	@PYTHON="$(PYTHON)" sh scripts/make-venv.sh $(VENV)
	$(BIN)/python -m pip install --quiet --constraint requirements.txt uv
	$(INSTALL) -r requirements.txt
	$(INSTALL) --no-deps --editable .
	@touch $@

# Some package mirrors do not carry libtpu, which must not keep the other slow tests from running.
$(EXTRAS): $(INSTALLED) requirements-extras.txt requirements-tpu.txt requirements-cuda.txt requirements-torch.txt
	$(INSTALL) -r requirements.txt -r requirements-extras.txt
	$(INSTALL) -r requirements-tpu.txt \
		|| echo "warning: libtpu could not be installed, so the tests that compile for a TPU will be skipped."
	[ "$$(uname)" != Linux ] || $(INSTALL) --no-deps --target $(VENV)/cuda -r requirements-cuda.txt
	python3 -m venv $(VENV)/torch && $(VENV)/torch/bin/python -m pip install --quiet -r requirements-torch.txt
	@touch $@
