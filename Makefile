PYTHON ?= python3
VENV = .venv
BIN = $(VENV)/bin

# pip compiles nothing, which saves a minute, so Python must keep what it compiles on import.
unexport PYTHONDONTWRITEBYTECODE
# Some tests and benchmarks import onnxruntime before cloneward can turn its telemetry off.
export ORT_DISABLE_TELEMETRY = 1

.PHONY: demo quick test check programs bench
.DEFAULT_GOAL = demo

demo: $(VENV)/.usable
	$(BIN)/cloneward demo

quick: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pytest -q -n auto --dist worksteal -m 'not slow and not peer'

test: check programs
	$(BIN)/pytest -q -n auto --dist worksteal

check: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

programs: $(VENV)/.installed
	scripts/install_test_programs.sh $(BIN)

# POOL is a folder of unrelated photos. docs/results.md says how to make the panel.
bench: $(VENV)/.art
	$(BIN)/python benchmarks/beside_art.py $(or $(OUT),build/bench) --pool $(POOL)

$(BIN)/pip:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "cloneward needs Python 3.11 or newer: set PYTHON.")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.usable: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q --no-compile -c constraints.txt -e .
	touch $@

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q --no-compile -c constraints.txt -e '.[dev]'
	touch $@ $(VENV)/.usable

include peers.mk
