import asyncio
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import torch

import cloneward
from cloneward.defenses.watermark import without_mark
from cloneward.errors import InputError
from cloneward.loading.load import load_model
from cloneward.options.model import ModelOptions
from cloneward.options.serving import ServeOptions
from cloneward.serving import app, server
from cloneward.serving.access import Access
from cloneward.serving.server import serve

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    monkeypatch.delenv("CLONEWARD_TOKEN", raising=False)
    monkeypatch.delenv("CLONEWARD_OWNER_TOKEN", raising=False)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.7", "models.example"])
def test_beyond_loopback_a_token_or_a_waiver_is_needed(host, monkeypatch):
    with pytest.raises(InputError, match=r"CLONEWARD_TOKEN.*--allow-no-token"):
        Access(ServeOptions(host=host))
    assert Access(ServeOptions(host=host, allow_no_token=True)).is_open
    monkeypatch.setenv("CLONEWARD_TOKEN", "open-sesame\n")
    access = Access(ServeOptions(host=host, allow_no_token=True))
    assert not access.is_open and access.caller({"authorization": "Bearer open-sesame"}) is None


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "localhost"])
def test_loopback_needs_no_token(host):
    assert Access(ServeOptions(host=host)).is_open


def test_a_port_in_use(target):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="in use"):
        serve(target, ServeOptions(port=taken.getsockname()[1]), print)


@pytest.mark.parametrize("pixel_range", [None, (0, 1)])
def test_preprocessing_that_was_only_assumed_is_logged(target, caplog, pixel_range):
    module = load_model(target.network(), ModelOptions(input_shape="16x16", pixel_range=pixel_range))
    serve(module, ServeOptions(port=0), lambda url: signal.raise_signal(signal.SIGTERM))
    assert ("assumed to take" in caplog.text) == (pixel_range is None)


@pytest.mark.parametrize("missing", ["fastapi", "uvicorn"])
def test_without_the_extra_it_is_named(target, monkeypatch, missing):
    monkeypatch.setitem(sys.modules, missing, None)
    for module in ("app", "server"):
        monkeypatch.delitem(sys.modules, f"cloneward.serving.{module}")
    with pytest.raises(InputError, match=r"\[serve\]"):
        cloneward.serve(target, port=0)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_the_request_in_hand_finish(target, monkeypatch, number):
    answer, replies = target.answer, []

    def answer_after_a_signal(images, rng=None):
        if len(images) == 2:
            signal.raise_signal(number)
            time.sleep(0.5)
        return answer(images, rng)

    def call(url):
        tensor = {"name": "images", "datatype": "FP32", "shape": [2, 1, 16, 16], "data": [0] * 512}
        replies.append(pool.submit(httpx.post, f"{url}/infer", json={"inputs": [tensor]}, timeout=60))

    monkeypatch.setitem(vars(target), "answer", answer_after_a_signal)
    monkeypatch.setattr(server, "graph_to_serve", lambda target: None)
    before = signal.getsignal(number)
    with ThreadPoolExecutor(1) as pool:
        serve(target, ServeOptions(port=0), call)
    assert replies[0].result().json()["outputs"][0]["shape"] == [2, 4]
    assert signal.getsignal(number) == before


def test_it_serves_where_a_loop_runs_already_and_the_log_has_the_owners_token(target, caplog):
    def read_metrics(url):
        try:
            token = re.search(r"owner's token .* is (\w{64})", caplog.text)[1]
            return httpx.get(
                url.split("/v2")[0] + "/metrics", headers={"Authorization": f"Bearer {token}"}, timeout=60
            )
        finally:
            signal.raise_signal(signal.SIGINT)

    async def cell():
        cloneward.serve(target, port=0, on_ready=lambda url: replies.append(pool.submit(read_metrics, url)))

    replies = []
    with ThreadPoolExecutor(1) as pool:
        asyncio.run(cell())
    assert "cloneward_rejected_share" in replies[0].result().text


@pytest.mark.parametrize("mode", ["count", "decoy"])
def test_a_gate_that_only_counts_is_said_to_defend_nothing(caplog, mode):
    gated = cloneward.load(Path(__file__).parents[1] / "fixtures" / "decoy-3.safetensors")
    gated = type(gated)(gated.original, gated.defense.changed(mode=mode), gated.guard)
    without_mark(gated.guard).mode = mode
    serve(gated, ServeOptions(port=0), lambda url: signal.raise_signal(signal.SIGTERM))
    assert ("nothing is defended" in caplog.text) == (mode == "count")


def test_an_export_of_a_gate_that_only_counts_is_said_to_defend_nothing(caplog, tmp_path):
    gated = cloneward.load(Path(__file__).parents[1] / "fixtures" / "watermark-4.safetensors")
    without_mark(gated.guard).mode = "count"
    cloneward.export(gated, tmp_path / "model.onnx", runtime=True)
    cloneward.serve(tmp_path / "model.onnx", port=0, on_ready=lambda url: signal.raise_signal(signal.SIGTERM))
    assert "nothing is defended" in caplog.text


def test_a_model_that_stays_on_the_cpu_takes_the_cpus_short_turns(target, monkeypatch, tmp_path):
    cloneward.export(target, tmp_path / "model.onnx")
    made, inference = [], app.Inference
    monkeypatch.setattr(server, "choose_device", torch.device)
    monkeypatch.setattr(app, "Inference", lambda *given: made.append(inference(*given)) or made[-1])
    for device in ("cpu", "cuda"):
        cloneward.serve(
            tmp_path / "model.onnx",
            port=0,
            device=device,
            on_ready=lambda url: signal.raise_signal(signal.SIGTERM),
        )
    turns = [(each.long_turn, each.short_turn) for each in made]
    assert turns[0] == turns[1] and turns[0][1] < turns[0][0]


def test_a_server_on_a_daemon_thread_ends_with_its_program():
    model = Path(__file__).parents[1] / "fixtures" / "model-1.safetensors"
    program = f"""
import httpx, queue, threading, cloneward
ready = queue.Queue()
options = dict(model={str(model)!r}, port=0, on_ready=ready.put)
threading.Thread(target=cloneward.serve, kwargs=options, daemon=True).start()
httpx.get(ready.get(timeout=60), timeout=60, trust_env=False).raise_for_status()
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=120, check=False).returncode == 0
