PYTHON ?= python$(file < .python-version)
PYTHON_VERSION := $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_python_version())')
ifeq ($(PYTHON_VERSION),)
$(error $(PYTHON) was not found: install it, or name an interpreter with PYTHON=python3.15)
endif

BIN := .venv/bin
METADATA := pyproject.toml setup.py requirements.txt
RUNTIME_STAMP := .venv/.runtime-$(PYTHON_VERSION)
DEV_STAMP := .venv/.dev-$(PYTHON_VERSION)
# One single-threaded worker per core. Tests outside tests/gpu expect CPU results.
PYTEST := CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest -q --ignore tests/gpu \
	--numprocesses auto --maxprocesses 8 --dist loadfile

.PHONY: demo install lint test test-fast

demo: $(RUNTIME_STAMP)
	$(BIN)/mmssod demo --work-dir work_dirs/demo

install: $(DEV_STAMP)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

test: lint
	$(BIN)/pytest -q tests/gpu
	$(PYTEST)

test-fast: install
	$(PYTEST) -m 'not slow'

# A .venv of another Python version lacks this file, and is recreated.
$(BIN)/python$(PYTHON_VERSION):
	$(PYTHON) -m venv --clear .venv

$(RUNTIME_STAMP): $(METADATA) | $(BIN)/python$(PYTHON_VERSION)
	$(BIN)/python -m pip install -e .
	touch $@

$(DEV_STAMP): $(METADATA) | $(BIN)/python$(PYTHON_VERSION)
	$(BIN)/python -m pip install -e '.[dev,onnx]'
	touch $@ $(RUNTIME_STAMP)
