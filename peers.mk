# Tests and benchmarks against other people's programs. Every server listens on loopback only.
PEERS = .venv-peers
LOWEST = .venv-lowest

.PHONY: test-peers test-lowest bench-serve

test-peers: $(VENV)/.art $(PEERS)/.installed test-lowest
	$(VENV)/bin/pytest -q -m peer -n 2 --dist loadfile

test-lowest: $(LOWEST)/.installed
	PYTHONPATH=tests $(LOWEST)/bin/python tests/peers/main_path.py

# HARDENED is the folder that benchmarks/defaults.py wrote.
bench-serve: $(VENV)/.installed $(PEERS)/.installed
	$(VENV)/bin/python benchmarks/serving.py $(HARDENED)

$(VENV)/.art: tests/peers/requirements-art.txt $(VENV)/.installed
	$(VENV)/bin/pip install -q --no-compile -r $<
	touch $@

$(PEERS)/.installed: tests/peers/requirements-mlserver.txt | $(VENV)/.installed
	$(VENV)/bin/python -m venv $(PEERS)
	$(PEERS)/bin/pip install -q --no-compile -r $<
	touch $@

# Each dependency that pyproject.toml names, at its lower bound. pip cannot resolve that way.
$(LOWEST)/.installed: pyproject.toml
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/pip install -q uv
	$(LOWEST)/bin/uv pip install -q --python $(LOWEST) --upgrade --resolution lowest-direct -e '.[serve,parquet]'
	touch $@
