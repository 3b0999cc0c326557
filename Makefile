PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
# Never compile a dependency. The two exceptions are pure Python, and are published only as source.
WHEELS_ONLY := --only-binary :all: --no-binary pyspark --no-binary antlr4-python3-runtime
UV := $(BIN)/uv --quiet --system-certs

.PHONY: demo test lint docs lock

demo: $(READY)
	$(BIN)/holo demo

test: $(READY)
	$(BIN)/pytest -q --numprocesses 2 --dist loadgroup --no-loadscope-reorder

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/python docs/generate_reference.py

# Pins the latest releases that resolve together. torch's CUDA packages differ by platform, and torch pins them itself.
lock: $(READY)
	$(UV) pip compile pyproject.toml --extra dev $(WHEELS_ONLY) --no-header --no-annotate --upgrade --output-file .venv/lock.txt
	grep -vE '^(nvidia-|cuda-|triton)' .venv/lock.txt > constraints.txt

$(READY): pyproject.toml constraints.txt .python-version
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null || { \
		echo "holo needs Python 3.15, and '$(PYTHON)' is not that. Install it, then run: make $(MAKECMDGOALS) PYTHON=python3.15" >&2; \
		exit 1; }
	@echo "Installing into .venv. The first time, this downloads several GB on Linux."
	@$(BIN)/python -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null || $(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --only-binary :all: --constraint constraints.txt uv
	$(UV) pip install --python $(BIN)/python $(WHEELS_ONLY) --constraint constraints.txt --editable '.[dev]'
	touch $@
