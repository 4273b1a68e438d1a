# Tests and benchmarks against other people's programs. Every server listens on loopback only.
PEERS = .venv-peers

.PHONY: test-peers bench-serve

test-peers: $(VENV)/.art $(PEERS)/.installed
	$(VENV)/bin/pytest -q -m peer -n 2 --dist loadfile

# MODEL is an ONNX classifier of float32 images. Without one, an untrained LeNet-5 is served.
bench-serve: $(VENV)/.installed $(PEERS)/.installed
	PYTHONPATH=tests $(VENV)/bin/python benchmarks/serving.py $(MODEL)

$(VENV)/.art: tests/peers/requirements-art.txt $(VENV)/.installed
	$(VENV)/bin/pip install -q --no-compile -r $<
	touch $@

$(PEERS)/.installed: tests/peers/requirements-mlserver.txt | $(VENV)/.installed
	$(VENV)/bin/python -m venv $(PEERS)
	$(PEERS)/bin/pip install -q --no-compile -r $<
	touch $@
