import asyncio
import signal
import socket
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from loopback import serving

from cloneward.options.serving import ServeOptions
from cloneward.serving import protocols
from cloneward.serving import server as connections
from cloneward.serving.app import Shares
from cloneward.serving.inference import Inference
from cloneward.serving.server import serve
from cloneward_runtime.errors import RequestError
from cloneward_runtime.outputs import Outputs
from cloneward_runtime.shape import ImageShape

PREDICT = "/v1/models/model:predict"
IMAGE = {"instances": torch.zeros(1, 1, 16, 16).tolist()}
HALF_A_BODY = f"POST {PREDICT} HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{{".encode()


def stall(port, start):
    connection = socket.create_connection(("127.0.0.1", port), timeout=30)
    connection.sendall(start)
    return connection


def last_words(connection):
    """What the server sends before it closes."""
    said = b""
    with connection, suppress(ConnectionError):
        while more := connection.recv(4096):
            said += more
    return said


def test_stalled_connections_hold_no_place_and_the_quietest_make_room(target, monkeypatch):
    monkeypatch.setattr(connections, "_most_connections", lambda: 20)
    with serving(target, max_queue=2) as server, ExitStack() as stack:
        stalled = [stack.enter_context(stall(server.base_url.port, HALF_A_BODY)) for _ in range(40)]
        assert server.post(PREDICT, json=IMAGE).status_code == 200
        assert last_words(stalled[0]) == b""


def test_idle_slow_and_endless_requests_are_closed(target, monkeypatch):
    monkeypatch.setattr(connections, "HEAD_SECONDS", 0.3)
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.6)
    monkeypatch.setattr(protocols, "SILENT_SECONDS", 0.3)
    with serving(target) as server:
        starts = (b"", b"GET /v2 HTTP/1.1\r\nHo", b"GET /v2 HTTP/1.1\r\n\r\nG", HALF_A_BODY)
        starts += (b"GET /v2 HTTP/1.1\r\n\r\n",)
        stalled = [stall(server.base_url.port, start) for start in starts]
        assert [last_words(each)[9:12] for each in stalled] == [b"", b"", b"200", b"408", b"200"]
        monkeypatch.setattr(connections, "HEAD_SECONDS", 60)
        assert last_words(stall(server.base_url.port, b"GET /v2 HTTP/1.1\r\nX: " + b"x" * 2**17)) == b""


def test_a_connection_between_requests_outlasts_a_load_balancers(target, monkeypatch):
    assert connections.configure(None).timeout_keep_alive == connections.IDLE_SECONDS > 600
    monkeypatch.setattr(connections, "HEAD_SECONDS", 0.3)
    with serving(target) as server:
        kept = stall(server.base_url.port, b"GET /v2 HTTP/1.1\r\n\r\n")
        time.sleep(1)
        kept.sendall(b"GET /v2 HTTP/1.1\r\n\r\nGET /v2 HT")
        assert last_words(kept).count(b"200 OK") == 2


def test_a_half_sent_body_does_not_hold_up_a_stop(target, monkeypatch, capfd):
    monkeypatch.delenv("CLONEWARD_TOKEN", raising=False)
    monkeypatch.setattr(connections, "LAST_UPLOAD_SECONDS", 0.1)
    stalled = []

    def call(url):
        stalled.append(stall(int(url.split(":")[2].split("/")[0]), HALF_A_BODY))
        threading.Timer(0.5, signal.raise_signal, [signal.SIGTERM]).start()

    started = time.monotonic()
    serve(target, ServeOptions(port=0), call)
    assert time.monotonic() - started < protocols.SILENT_SECONDS and last_words(stalled[0]) == b""
    assert "Traceback" not in capfd.readouterr().err


def echoing(note):
    """A model that answers each image with its one pixel, in turns of four images or of one."""

    def outputs(images, clients):
        note(images)
        return Outputs.of(images.reshape(-1, 1))

    model = SimpleNamespace(shape=ImageShape(1, 1, 1), device=torch.device("cpu"), outputs=outputs)
    engine = SimpleNamespace(settle=lambda requests: [outputs.replies for _, _, outputs in requests])
    return Inference(model, ServeOptions(max_batch=4), engine, None)


def test_a_newcomer_is_answered_after_one_short_turn_of_a_flood():
    turns, running, release = [], threading.Event(), threading.Event()

    def note(images):
        turns.append("".join("fn"[int(pixel >= 10)] for pixel in images.flat))
        running.set()
        release.wait(30)

    async def flood_and_newcomer():
        inference, rows = echoing(note), np.arange(7.0).reshape(7, 1, 1, 1)
        flood = [
            asyncio.create_task(inference.answer("f", None, images)) for images in (rows, rows[:1], rows[:1])
        ]
        await asyncio.to_thread(running.wait, 30)
        newcomer = asyncio.create_task(inference.answer("n", None, 10 + rows[:2]))
        await asyncio.sleep(0)
        release.set()
        answers = await asyncio.gather(*flood, newcomer)
        inference.close()
        return [answered.ravel().tolist() for answered in answers]

    assert asyncio.run(flood_and_newcomer()) == [list(range(7)), [0], [0], [10, 11]]
    assert turns == ["ffff", "n", "f", "n", "f", "f", "f", "f"]


def test_a_crowd_of_callers_is_answered_in_batches_and_each_gets_its_own_answer():
    sizes, release = [], threading.Event()

    def note(images):
        release.wait(30)
        sizes.append(len(images))

    async def crowd():
        inference, rows = echoing(note), np.arange(16.0).reshape(16, 1, 1, 1, 1)
        asked = [asyncio.create_task(inference.answer(n, None, row)) for n, row in enumerate(rows)]
        await asyncio.sleep(0)
        release.set()
        answers = await asyncio.gather(*asked)
        inference.close()
        return [answered.item() for answered in answers]

    assert asyncio.run(crowd()) == list(range(16))
    assert max(sizes) == 4 and sizes[-1] == 1


def test_a_full_queue_refuses_the_caller_who_filled_it_and_not_the_next():
    places, requests = Shares(4, "Full."), defaultdict(ExitStack)

    def take(caller):
        requests[caller].enter_context(places.held_by(caller))(1)

    for caller in "ffffnn":
        take(caller)
    for caller in "fn":
        with pytest.raises(RequestError, match="Full"):
            take(caller)
    take("a"), take("b")
    with pytest.raises(RequestError):
        take("c")
    requests["f"].close()
    take("c")
    assert places.total == 5


def test_a_form_that_stalls_or_is_too_long_is_refused_without_a_token(target, monkeypatch):
    monkeypatch.setattr("cloneward.serving.owner._FORM_SECONDS", 0.2)
    with serving(target) as server:
        half = b"POST /dashboard HTTP/1.1\r\nContent-Length: 99\r\n\r\naction="
        assert last_words(stall(server.base_url.port, half))[9:12] == b"408"
        assert server.post("/dashboard", content=iter([b"x" * 9000] * 2)).status_code == 413
