import pickle
import re
import socket
import time
import traceback
from email.utils import formatdate

import pytest
import torch
from mock_endpoint import V2_PATH, mock_endpoint, v2_logits, v2_pages

from cloneward.errors import FatalTargetError, IncompleteError, InputError
from cloneward.targets.endpoint.http import retry_after

TOKEN = "tok-4f9a-secret"


def troubled(target, *troubles):
    """A server whose first predictions go wrong."""
    return mock_endpoint(
        v2_logits(target), v2_pages(), lambda number: dict(enumerate(troubles, 1)).get(number)
    )


def test_drops_429_and_5xx_are_outlasted(connect, target, images):
    with troubled(target, "drop", (500, {}, b"oops"), (429, {}, b""), (503, {}, {})) as server:
        assert torch.equal(connect(server.url + V2_PATH, output_kind="logits")(images), target(images))
    assert len(server.posts) == 5


def test_a_time_out_is_retried(connect, target, images):
    def slow_at_first(body):
        time.sleep(1.5 if len(server.posts) == 1 else 0)
        return v2_logits(target)(body)

    with mock_endpoint(slow_at_first, v2_pages()) as server:
        remote = connect(server.url + V2_PATH, output_kind="logits", timeout=0.5)
        assert torch.equal(remote(images), target(images))
    assert len(server.posts) > 1


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nX-Slow: ", b"HTTP/1.1 200 OK\r\n\r\n"])
def test_the_time_out_bounds_a_reply_that_drips(connect, target, images, start):
    with troubled(target, ("drip", start)) as server:
        remote = connect(server.url + V2_PATH, output_kind="logits", timeout=0.5, retries=0)
        started = time.monotonic()
        with pytest.raises(IncompleteError, match=r"no whole reply within 0\.5 seconds"):
            remote(images)
        assert time.monotonic() - started < 4


def test_a_long_wait_is_announced_before_it_begins(connect, target, images, caplog, monkeypatch):
    def sleep(seconds):
        if seconds > 100:
            raise InterruptedError

    monkeypatch.setattr(time, "sleep", sleep)
    with troubled(target, (503, {"Retry-After": "900"}, b"")) as server, pytest.raises(InterruptedError):
        connect(server.url + V2_PATH)(images)
    assert re.search(r"asks for a pause\. Waiting (89\d|900) seconds", caplog.text)


@pytest.mark.parametrize(
    ("token", "header", "scheme"),
    [(TOKEN, "Authorization", "Bearer"), (TOKEN, "X-Api-Key", "Basic"), ("", "Authorization", "Basic")],
)
def test_a_password_does_not_replace_the_token(
    connect, target, images, monkeypatch, caplog, token, header, scheme
):
    monkeypatch.setenv("CLONEWARD_ENDPOINT_TOKEN", token)
    with troubled(target) as server:
        connect(server.url.replace("//", "//me:hunter2@") + V2_PATH, token_header=header)(images)
    assert server.posts[0].headers["Authorization"].startswith(scheme)
    assert ("password are not" in caplog.text) == (scheme == "Bearer")


def test_retries_run_out(connect, target, images):
    with troubled(target, *[(500, {}, b"Traceback\nKeyError: 'x'")] * 9) as server:
        remote = connect(server.url + V2_PATH, retries=2)
        with pytest.raises(IncompleteError, match=r"3 times.*500 \(KeyError: 'x'\)"):
            remote(images)
    assert len(server.posts) == 3


def test_a_server_that_is_not_there_is_given_up_early(connect):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(IncompleteError, match="3 times"):
            connect(f"http://127.0.0.1:{silent.getsockname()[1]}{V2_PATH}")


def test_retry_after_is_honoured(connect, target, images):
    with troubled(target, (429, {"Retry-After": "0.4"}, b"")) as server:
        connect(server.url + V2_PATH, output_kind="logits")(images)
    assert server.posts[1].time - server.posts[0].time >= 0.4


def test_retry_after_as_a_date_or_as_nonsense():
    assert retry_after(formatdate(time.time() + 100, usegmt=True)) == pytest.approx(100, abs=5)
    assert retry_after(formatdate(0)) == 0
    assert [retry_after(header) for header in ("", "soon", "-1", "nan")] == [None] * 4


@pytest.mark.parametrize(
    ("trouble", "error", "message"),
    [
        ((401, {}, b""), FatalTargetError, "CLONEWARD_ENDPOINT_TOKEN"),
        ((403, {}, b""), FatalTargetError, "403"),
        ((429, {"Retry-After": "86400"}, b""), FatalTargetError, "24.0 hours"),
        ((400, {}, {"error": "wrong\x1b[2J shape"}), InputError, r"wrong \[2J shape.*--input-shape"),
        ((422, {}, {"detail": "no x"}), InputError, "no x"),
        ((413, {}, b""), InputError, "Lower --request-batch"),
        ((307, {"Location": "/elsewhere?key=abcdef"}, b""), InputError, "/elsewhere, and no"),
    ],
)
def test_some_replies_stop_it_at_once(connect, target, images, trouble, error, message):
    with troubled(target, trouble) as server, pytest.raises(error, match=message):
        connect(server.url + V2_PATH)(images)
    assert len(server.posts) == 1


def test_the_cap_counts_retries_and_is_never_passed(connect, target, images):
    with troubled(target, "drop") as server, pytest.raises(FatalTargetError, match="--max-queries 14"):
        connect(server.url + V2_PATH, output_kind="logits", request_batch=4, max_queries=14)(images)
    assert len(server.posts) == 3


@pytest.mark.parametrize(("header", "value"), [("Authorization", f"Bearer {TOKEN}"), ("X-Api-Key", TOKEN)])
def test_the_token_is_sent_and_kept_nowhere(connect, target, images, tmp_path, monkeypatch, header, value):
    monkeypatch.setenv("MY_TOKEN", TOKEN)
    with troubled(target) as server:
        remote = connect(server.url + V2_PATH, token_env="MY_TOKEN", token_header=header)
        remote = remote.keeping_ledger(tmp_path).for_run("run")
        remote(images)
    assert {post.headers[header] for post in server.posts} == {value}
    assert TOKEN.encode() not in pickle.dumps(remote) + (tmp_path / "ledger.sqlite").read_bytes()


def test_no_secret_shows_in_a_name_a_digest_or_a_message(connect, target, images, monkeypatch):
    monkeypatch.setenv("CLONEWARD_ENDPOINT_TOKEN", TOKEN)
    secrets = [TOKEN, "hunter2", "query-secret"]
    with troubled(target, (401, {}, {"error": " ".join(secrets)})) as server:
        remote = connect(server.url.replace("//", f"//me:{secrets[1]}@") + f"{V2_PATH}?key={secrets[2]}")
        with pytest.raises(FatalTargetError) as caught:
            remote(images)
        assert remote.name == server.url + V2_PATH
        assert remote.digest() == connect(remote.name).digest()
    assert server.posts[0].path == f"{V2_PATH}/infer?key=query-secret"
    shown = "".join(traceback.format_exception(caught.value))
    assert not any(secret in shown for secret in secrets)


@pytest.mark.parametrize(
    ("url", "fix"), [("http://me:hunter2@:x/", "cannot be read"), ("http://127.0.0.1/predict", "--protocol")]
)
def test_a_url_that_says_too_little(connect, url, fix):
    with pytest.raises(InputError, match=fix) as caught:
        connect(url)
    assert "hunter2" not in str(caught.value)
