import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from cloneward.errors import InputError
from cloneward.loading.load import load_model
from cloneward.options.model import ModelOptions
from cloneward.options.serving import ServeOptions
from cloneward.serving.access import required_token
from cloneward.serving.server import serve


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    monkeypatch.delenv("CLONEWARD_TOKEN", raising=False)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.7", "models.example"])
def test_beyond_loopback_a_token_or_a_waiver_is_needed(host, monkeypatch):
    with pytest.raises(InputError, match=r"CLONEWARD_TOKEN.*--allow-no-token"):
        required_token(ServeOptions(host=host))
    assert required_token(ServeOptions(host=host, allow_no_token=True)) is None
    monkeypatch.setenv("CLONEWARD_TOKEN", "open-sesame\n")
    assert required_token(ServeOptions(host=host, allow_no_token=True)) == "open-sesame"


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "localhost"])
def test_loopback_needs_no_token(host):
    assert required_token(ServeOptions(host=host)) is None


def test_a_port_in_use(target):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="in use"):
        serve(target, ServeOptions(port=taken.getsockname()[1]), print)


@pytest.mark.parametrize("pixel_range", [None, (0, 1)])
def test_preprocessing_that_was_only_assumed_is_logged(target, caplog, pixel_range):
    module = load_model(target.network(), ModelOptions(input_shape="16x16", pixel_range=pixel_range))
    serve(module, ServeOptions(port=0), lambda url: signal.raise_signal(signal.SIGTERM))
    assert ("assumed to take" in caplog.text) == (pixel_range is None)


def test_without_fastapi_the_extra_is_named(target, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastapi", None)
    monkeypatch.delitem(sys.modules, "cloneward.serving.app", raising=False)
    with pytest.raises(InputError, match=r"\[serve\]"):
        serve(target, ServeOptions(port=0), print)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_the_request_in_hand_finish(target, monkeypatch, number):
    answer, replies = target.answer, []

    def answer_after_a_signal(images):
        if len(images) == 2:
            signal.raise_signal(number)
            time.sleep(0.5)
        return answer(images)

    def call(url):
        tensor = {"name": "images", "datatype": "FP32", "shape": [2, 1, 16, 16], "data": [0] * 512}
        replies.append(pool.submit(httpx.post, f"{url}/infer", json={"inputs": [tensor]}, timeout=60))

    monkeypatch.setattr(target, "answer", answer_after_a_signal)
    before = signal.getsignal(number)
    with ThreadPoolExecutor(1) as pool:
        serve(target, ServeOptions(port=0), call)
    assert replies[0].result().json()["outputs"][0]["shape"] == [2, 4]
    assert signal.getsignal(number) == before
