PYTHON ?= python3
BIN := .venv/bin
RIGS := sglang vllm

# An installed library that is never compiled to bytecode is compiled again by every process.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup engines quickstart test test-fast lint

setup: .venv/ready

engines: $(RIGS:%=.engines/%/ready)

quickstart: setup
	@if [ -e runs/quickstart ]; then mv --verbose --backup=numbered -T runs/quickstart runs/quickstart.old; fi
	$(BIN)/pitstop train examples/quickstart.toml

test: setup engines
	$(BIN)/pytest

test-fast: setup
	$(BIN)/pytest -m "not slow"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[nixl,dev]"
	touch $@

# A rig is an engine's own environment, made to run on a CPU.
.engines/%/ready: pyproject.toml tests/rigs/%/pyproject.toml tests/rigs/%/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-deps --requirement tests/rigs/$*/requirements.txt --editable tests/rigs/$* --editable .
	touch $@
