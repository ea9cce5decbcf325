PYTHON ?= python3
BIN := .venv/bin
RIGS := vllm megatron sglang

# Engines bring a newer torch than .venv has, and the refit runs inside them.
NEWER_TORCH := 2.14.1
NEWER_TORCH_ENV := .engines/torch-$(NEWER_TORCH)

# Libraries are compiled to bytecode as they are first imported, which spares most of their files. It must be kept.
unexport PYTHONDONTWRITEBYTECODE

# pip installs on one core, so build two environments at a time.
MAKEFLAGS += --jobs=2

# The tests of a file share its servers. tests/conftest.py orders the files.
TWO_AT_ONCE := --numprocesses 2 --dist loadfile --no-loadscope-reorder

site_of = $$($(1)/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

.PHONY: setup engines quickstart test test-all test-fast test-newer-torch test-ray test-slurm support lint

setup: .venv/ready

engines: .engines/lent/ready $(RIGS:%=.engines/%/ready) .engines/verl/ready .engines/verifiers/ready .engines/node/ready

quickstart: setup
	@if [ -e runs/quickstart ]; then mv --verbose --backup=numbered -T runs/quickstart runs/quickstart.old; fi
	$(BIN)/pitstop train examples/quickstart.toml

test: setup engines
	$(BIN)/pytest $(TWO_AT_ONCE)

test-all: setup engines
	$(BIN)/pytest $(TWO_AT_ONCE) --all
	$(MAKE) test-newer-torch

test-newer-torch: $(NEWER_TORCH_ENV)/ready
	$(NEWER_TORCH_ENV)/bin/python -m pytest $(TWO_AT_ONCE) tests/refit

test-fast: setup
	$(BIN)/pytest $(TWO_AT_ONCE) -m "not slow"

test-ray: setup engines
	$(BIN)/pytest --ray tests/launch/test_ray.py

test-slurm: setup .engines/slurm/ready
	PITSTOP_TEST_SLURM=.engines/slurm $(BIN)/pytest tests/launch/test_slurm.py

support: setup engines
	$(BIN)/pytest $(TWO_AT_ONCE) --all --support docs/support.jsonl tests/engines/test_families.py tests/engines/test_contract.py::test_every_cell; \
		status=$$?; $(BIN)/python -m tests.support.table && exit $$status

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	touch $@

# A rig is an engine's own environment, made to run on a CPU.
.engines/%/ready: pyproject.toml tests/rigs/%/pyproject.toml tests/rigs/%/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --no-deps --requirement tests/rigs/$*/requirements.txt --editable tests/rigs/$* --editable .
	echo "$(CURDIR)/.engines/lent" > "$(call site_of,$(@D))/lent.pth"
	touch $@

# verl is a peer to compare with. It runs under .venv, where the stray top-level packages of its wheels would hide ours.
.engines/verl/ready: tests/rigs/verl/requirements.txt | .venv/ready
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-compile --no-deps --target $(@D) --requirement $<
	cd $(@D) && rm -rf tests scripts recipe tutorial
	touch $@

# verifiers needs an older openai than .venv has, and nothing of Pitstop.
.engines/verifiers/ready: tests/rigs/verifiers/requirements.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --no-compile --no-deps --requirement $<
	touch $@

.engines/node/ready: tests/rigs/node/package.json tests/rigs/node/package-lock.json
	mkdir -p $(@D) && cp $^ $(@D)
	cd $(@D) && npm ci --silent --ignore-scripts --no-audit --no-fund
	touch $@

# The rigs borrow the torch of .venv, so that it is unpacked and compiled once.
.engines/lent/ready: .venv/ready
	rm -rf $(@D) && mkdir -p $(@D)
	site="$(call site_of,.venv)" && ln -s "$$site"/torch "$$site"/torch-*.dist-info "$$site"/torchgen "$$site"/functorch $(@D)
	touch $@

# This one is the other way round: it has its own torch, and borrows all else from .venv.
$(NEWER_TORCH_ENV)/ready: .venv/ready
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --no-compile torch==$(NEWER_TORCH)
	echo "import site; site.addsitedir('$(call site_of,.venv)')" > "$(call site_of,$(@D))/lent.pth"
	touch $@

# Megatron-Core is published for Python 3.12 only. Its one compiled module serves its data sets, which are not used.
.engines/megatron/ready: .engines/megatron/core
.engines/megatron/core:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-deps --upgrade --ignore-requires-python --python-version 3.12 --only-binary :all: \
		megatron-core==0.19.2 --target "$(call site_of,$(@D))"
	touch $@

# Slurm is unpacked and not installed, so that no service starts.
.engines/slurm/ready:
	mkdir -p $(@D)
	cd $(@D) && apt-get download slurmctld slurmd slurm-client slurm-wlm-basic-plugins libhwloc15 liblua5.1-0 libmunge2
	cd $(@D) && for package in *.deb; do dpkg-deb --extract $$package . && rm $$package; done
	touch $@
