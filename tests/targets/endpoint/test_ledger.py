import pickle
import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
import torch
from mock_endpoint import V2_PATH, images_in, mock_endpoint, v2_logits, v2_pages

from cloneward.errors import FatalTargetError, InputError
from cloneward.targets.endpoint.ledger import Ledger

pytestmark = pytest.mark.slow

FIXTURE = Path(__file__).parents[2] / "fixtures" / "ledger-1.sqlite"


@pytest.fixture
def server(target):
    with mock_endpoint(v2_logits(target), v2_pages()) as server:
        yield server


def on_workers(remote, images, count=3):
    """Pickled copies share nothing but the ledger, as processes do."""
    copies = [pickle.loads(pickle.dumps(remote)).for_run(f"run-{index}") for index in range(count)]
    with ThreadPoolExecutor(count) as pool:
        return [pool.submit(copy, images) for copy in copies]


def test_a_restart_sends_only_what_is_new(connect, server, images, tmp_path):
    def start(position=0):
        return (
            connect(server.url + V2_PATH, request_batch=4).keeping_ledger(tmp_path).for_run("run", position)
        )

    first = start()(images[:8])
    paid = images_in(server.posts)
    assert torch.equal(start(position=4)(images[4:8]), first[4:])
    assert images_in(server.posts) == paid
    assert torch.equal(start()(images)[:8], first)
    assert images_in(server.posts) == paid + 4
    assert (tmp_path / "ledger.sqlite").stat().st_mode & 0o777 == 0o600


def test_another_query_never_gets_a_kept_answer(connect, server, images, tmp_path):
    remote = connect(server.url + V2_PATH, output_kind="logits").keeping_ledger(tmp_path)
    rescaled = connect(server.url + V2_PATH, output_kind="logits", pixel_range=(0, 2)).keeping_ledger(
        tmp_path
    )
    remote.for_run("run")(images)
    remote.for_run("run")(images.flip(0))
    remote.for_run("run", 12)(images)
    remote.for_run("other")(images)
    rescaled.for_run("run")(images)
    assert len(server.posts) == 5


def test_an_unreadable_answer_is_not_kept(connect, target, images, tmp_path):
    with mock_endpoint(v2_logits(target), v2_pages(), {1: (200, {}, {"outputs": []})}.get) as server:
        remote = connect(server.url + V2_PATH, output_kind="logits").keeping_ledger(tmp_path)
        with pytest.raises(InputError):
            remote.for_run("run")(images)
        assert torch.equal(remote.for_run("run")(images), target(images))


def test_workers_share_one_cap(connect, server, images, tmp_path):
    remote = connect(server.url + V2_PATH, request_batch=2, max_queries=31).keeping_ledger(tmp_path)
    errors = [result.exception() for result in on_workers(remote, images)]
    assert any(isinstance(error, FatalTargetError) for error in errors)
    assert images_in(server.posts) == 31


def test_workers_share_one_rate(connect, server, images, tmp_path):
    remote = connect(server.url + V2_PATH, output_kind="logits", request_batch=3, rate_limit=10)
    remote = remote.keeping_ledger(tmp_path)
    started = time.time()
    on_workers(remote, images)
    assert len(server.posts) == 12
    assert all(post.time >= started + index / 10 for index, post in enumerate(server.posts))


def test_one_workers_retry_after_pauses_the_others(connect, target, images, tmp_path):
    with mock_endpoint(v2_logits(target), v2_pages(), {1: (503, {"Retry-After": "1"}, b"")}.get) as server:
        remote = connect(server.url + V2_PATH, output_kind="logits", retries=0).keeping_ledger(tmp_path)
        assert on_workers(remote, images, count=1)[0].exception()
        assert not on_workers(remote, images, count=1)[0].exception()
    assert server.posts[1].time - server.posts[0].time >= 1


def test_the_stored_format_opens(tmp_path):
    shutil.copy(FIXTURE, tmp_path / "ledger.sqlite")
    ledger = Ledger(tmp_path)
    assert ledger.lookup(("evaluation", 64, "ab" * 32))["scores"].tolist() == [[0.25, 0.75]]
    with ledger.traffic() as traffic:
        assert traffic.sent == 65


def test_a_newer_or_damaged_ledger_is_refused_and_left_alone(tmp_path):
    path = Ledger(tmp_path).path
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(InputError, match="Upgrade"):
        Ledger(tmp_path)
    path.write_bytes(b"damaged" * 99)
    with pytest.raises(FatalTargetError, match="delete it"):
        Ledger(tmp_path)
    assert path.read_bytes() == b"damaged" * 99
