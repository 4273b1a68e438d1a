"""The state and the engine with no model, on both kinds of database."""

import os
import random
import shutil
import sqlite3
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from loopback import receiver
from programs import PASSWORD
from tie_traffic import TIES, photos

from cloneward_runtime.database import StateError
from cloneward_runtime.engine import Engine, Rules, Ticket, Webhook
from cloneward_runtime.errors import InputError, RequestError
from cloneward_runtime.outputs import Outputs
from cloneward_runtime.state import Account, State
from cloneward_runtime.ties import image_of, read_evidence
from cloneward_runtime.watch import Alarm

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


def observe(watch, shared, pixels, outputs, earns):
    """A monitor that counts images, and accuses the record that `pixels` names."""
    records = {"client": watch, "pool": shared}
    for record in filter(None, records.values()):
        record.images += 1
    if pixels:
        records[pixels].alarm = Alarm(6, "Why.")
    return ~outputs.rejected


def opened(place, gate="gate", monitor=observe, **rules):
    manifest = SimpleNamespace(monitor=SimpleNamespace(gate=gate, observe=monitor), ties=None, class_names=())
    return closing(Engine(manifest, place, Rules(**rules)))


def ask(engine, *names, accused=None):
    """The number of those clients who are answered, in one batch."""
    outputs = Outputs.of(np.ones((1, 1), np.float32))
    outcomes = engine.settle(
        [(Ticket(name, 1, None, engine.rules.quota), accused, outputs) for name in names]
    )
    return sum(not isinstance(outcome, RequestError) for outcome in outcomes)


def accuse(engine, name):
    ask(engine, name or "newcomer", accused="client" if name else "pool")


def watch_of(place, name):
    """A client's record as the monitor is given it."""
    seen = []
    with opened(place, monitor=lambda watch, *given, earns: seen.append(watch) or np.ones(1, bool)) as engine:
        ask(engine, name)
    return seen[0]


def test_servers_that_start_together_and_lock_in_any_order_keep_each_quota_exactly(place):
    names, together = [f"client {number}" for number in range(6)], threading.Barrier(4)

    def server(seed):
        together.wait()
        with opened(place, quota=25) as engine:
            rng = random.Random(seed)
            return sum(ask(engine, *rng.sample(names, 4)) for _ in range(15))

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(server, range(4))) == 150
    with closing(State(place, read_only=True)) as state:
        assert {account.name: account.this_month for account in state.accounts()} == dict.fromkeys(names, 25)
        assert state.pooled().images == 150


def test_an_error_undoes_the_whole_transaction(place):
    with closing(State(place)) as state:
        with pytest.raises(ZeroDivisionError), state.transaction(["ann"]) as held:
            held["ann"].images = state.pool().images = 1
            state.execute("INSERT INTO cloneward_unposted (id) VALUES ('x')")
            1 / 0  # noqa: B018
        with state.transaction():
            assert not state.execute("SELECT * FROM cloneward_unposted")
        assert (list(state.accounts()), state.pooled()) == ([], Account(""))


def test_names_stay_text_and_every_client_is_listed_across_pages(place, monkeypatch):
    monkeypatch.setattr("cloneward_runtime.state._PAGE", 2)
    names = ["'; DROP TABLE cloneward_clients; --", "%s ? %", "007", "7", "Zoë\n", "😀" * 200, "zoë"]
    with opened(place) as engine:
        assert ask(engine, *names) == 7 and sorted(engine.state.clients()) == sorted(names)
        for name in ("a\0b", "\ud800", "x" * 201, 7):
            with pytest.raises(RequestError, match="client's name"):
                engine.admit(name, 1)


def test_blocks_and_alarms_are_shared_and_only_a_block_outlasts_a_new_gate(place):
    with opened(place) as one, opened(place, on_alarm="block") as two:
        one.block("ann")
        accuse(one, "eve")
        assert [ask(two, name) for name in ("ann", "eve", "bob")] == [0, 0, 1]
        assert not two.admits_at_once("ann") and two.admits_at_once("bob")
        with opened(place, "new gate", on_alarm="block") as new:
            assert [ask(new, name) for name in ("ann", "eve")] == [0, 1]
        one.block("ann", False)
        assert [one.clear_alarm(name) for name in ("eve", "eve", "mistyped")] == [True, False, False]
        assert ask(two, "ann", "eve") == 2 and two.state.clients() == ["ann", "bob", "eve"]


def test_damaged_evidence_starts_again_and_the_alarm_stays(place, caplog):
    with opened(place) as engine:
        accuse(engine, "eve")
        engine.state.execute("UPDATE cloneward_clients SET record = ?", [b"damaged"])
    assert [watch_of(place, "eve").alarm for _ in range(2)] == [Alarm(6, "Why.")] * 2
    assert caplog.text.count("evidence on 'eve' is damaged") == caplog.text.count("Alarm for") == 1


@pytest.mark.parametrize(
    ("period", "counts"),
    [("2027-01", ("2027-01", 7, "", 0)), ("2027-01-31", ("2027-01", 7, "2027-01-31", 7))],
)
def test_the_counts_and_alarms_of_format_1_are_kept(tmp_path, period, counts):
    file = shutil.copy(FIXTURES / "clients-1.sqlite", tmp_path / "clients.sqlite")
    with closing(sqlite3.connect(file)) as database, database:
        database.execute("REPLACE INTO allowances VALUES ('ann', 9.5, ?, 7)", [period])
    before = file.read_bytes()
    with closing(State(tmp_path, read_only=True)) as state:
        assert state.clients() == ["ann", "eve"] and file.read_bytes() == before
    with closing(State(tmp_path)) as state:
        ann, eve = map(state.account, state.clients())
    assert (ann.images, ann.paid_until) == (10, 9.5)
    assert (ann.month, ann.this_month, ann.day, ann.this_day) == counts
    assert eve.alarm.startswith("7 of its last 7") and eve.alarm_after == 7


def test_a_state_of_format_2_opens(tmp_path):
    shutil.copy(FIXTURES / "clients-2.sqlite", tmp_path / "clients.sqlite")
    with closing(State(tmp_path)) as state:
        ann, eve = state.accounts()
    assert (ann.this_month, ann.this_day, ann.rate, eve.images, eve.alarm) == (7, 3, 2.0, 40, "Why.")


def test_a_state_of_format_3_opens_whole(tmp_path):
    shutil.copy(FIXTURES / "clients-3.sqlite", tmp_path / "clients.sqlite")
    with opened(tmp_path) as engine:
        state, watch = engine.state, watch_of(tmp_path, "eve")
        assert (watch.rejected, watch.alarm) == (20, Alarm(6, "Why.", (5, 6)))
        assert state.account("ann").this_month == 7 and state.account("bob").blocked
        (ties,) = read_evidence(state, TIES.key).sources
        assert (image_of(state, ties[1]) == photos(2, side=16)[1]).all() and state.pooled().alarm == "Pooled."


def test_what_cannot_keep_evidence_is_refused(tmp_path):
    with pytest.raises(InputError, match="Harden it with this version"):
        opened(tmp_path, keep_evidence=True)
    with pytest.raises(InputError, match="Give --state"):
        Engine(SimpleNamespace(monitor=None, ties=TIES), None, Rules(keep_evidence=True))


def test_a_quota_that_appears_where_nothing_is_kept_admits_nobody():
    with opened(None) as engine, pytest.raises(StateError) as refusal:
        engine.admit("ann", 1, quota=5)
    assert refusal.value.status == 503 and "needs --state" in refusal.value.reason


@pytest.mark.parametrize(
    ("now", "period", "hours"),
    [("2028-02-28 18:00Z", "month", 30), ("2027-12-31 23:00Z", "month", 1), ("2028-02-01 06:00Z", "day", 18)],
)
def test_a_quota_starts_again_when_its_period_ends(tmp_path, monkeypatch, now, period, hours):
    clock = SimpleNamespace(time=datetime.fromisoformat(now).timestamp)
    monkeypatch.setattr("cloneward_runtime.engine.time", clock)
    with opened(tmp_path, quota=1, quota_period=period) as engine:
        assert [ask(engine, "ann") for _ in range(2)] == [1, 0]
        with pytest.raises(RequestError) as refusal:
            engine.admit("ann", 1)
        assert refusal.value.headers == {"Retry-After": str(hours * 3600)}
        for early, answered in [(1, 0), (0, 1)]:
            clock.time = (datetime.fromisoformat(now) + timedelta(hours=hours, seconds=-early)).timestamp
            assert ask(engine, "ann") == answered


def test_a_state_that_is_missing_or_newer_is_refused(place):
    with pytest.raises(InputError, match="There is no state"):
        State(place, read_only=True)
    with closing(State(place)) as state:
        is_file = isinstance(place, Path)
        state.execute("PRAGMA user_version = 99" if is_file else "UPDATE cloneward_format SET number = 99")
    with pytest.raises(InputError, match="Upgrade cloneward"):
        State(place)


@pytest.mark.slow
def test_nobody_is_answered_while_the_database_is_down_and_all_goes_on_after(database):
    with opened(database.new_state(), quota=3) as engine:
        assert ask(engine, "ann") == 1
        with pytest.raises(StateError), engine.state.transaction(["ann"]) as held:
            held["ann"].this_month = 0
            database.crash()
        try:
            with pytest.raises(StateError) as refusal:
                ask(engine, "ann")
        finally:
            database.start()
        assert refusal.value.status == 503 and ask(engine, "ann") == 1
        database.crash()
        database.start()
        assert [ask(engine, "ann") for _ in range(2)] == [1, 0] and engine.state.clients() == ["ann"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("@", "-wrong@"),
        ("/postgres?", "/missing?"),
        ("@", "%zz@"),
        ("owner:", "owner:a@"),
        ("owner:", "owner:a/"),
        ("postgresql://", "postgresql+psycopg://"),
        ("postgresql://", "postgresql:/"),
        ("?", "?unknown=1&"),
    ],
)
def test_no_error_shows_the_password(database, right, wrong, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="--state") as error:
        State(database.new_state().replace(right, wrong))
    assert PASSWORD not in "".join(traceback.format_exception(error.value)) and not list(tmp_path.iterdir())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows has no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_waits_for_another_threads_transaction(tmp_path):
    state, has_begun = State(tmp_path), threading.Event()

    def slowly():
        with state.transaction(["ann"]) as held:
            has_begun.set()
            time.sleep(0.2)
            held["ann"].images = 1

    threading.Thread(target=slowly).start()
    has_begun.wait()
    if (child := os.fork()) == 0:
        os._exit(0)
    assert state.clients() == ["ann"] and os.waitpid(child, 0)[1] == 0


def test_two_servers_post_each_alarm_until_it_is_taken_once_and_no_answer_waits(place, monkeypatch, caplog):
    monkeypatch.setattr("cloneward_runtime.engine._SOONEST_RETRY", 0.01)
    monkeypatch.setattr("cloneward_runtime.engine._LOOK_SECONDS", 0.01)
    with receiver(500, 302) as (url, posts, may_answer):
        with opened(place, alarm_webhook=url) as one, opened(place, alarm_webhook=url) as two:
            for engine, name in [(one, "<!here>"), (two, "<!here>"), (two, None)]:
                accuse(engine, name)
            assert ask(one, "<!here>") == ask(two, "ann") == 1 and posts.empty()
            may_answer.set()
            seen = [posts.get(timeout=10) for _ in range(4)]
        taken = {body["client"]: body for status, body in seen if status == 200}
        assert taken.keys() == {"<!here>", None} and len({body["id"] for _, body in seen}) == 2
    assert "the client '&lt;!here&gt;', after 6 images: Why." in taken["<!here>"]["text"]
    with closing(State(place)) as state:
        assert posts.empty() and not state.execute("SELECT * FROM cloneward_unposted")
    assert "tried again" in caplog.text and "secret-path" not in caplog.text


def test_an_alarm_is_posted_after_a_restart(tmp_path, monkeypatch):
    with receiver() as (url, posts, may_answer):
        with monkeypatch.context() as patch:
            patch.setattr(Webhook, "_work", lambda self: None)
            with opened(tmp_path, alarm_webhook=url) as engine:
                accuse(engine, "eve")
        may_answer.set()
        with opened(tmp_path, alarm_webhook=url):
            assert posts.get(timeout=10)[1]["client"] == "eve"


@pytest.mark.parametrize("url", ["127.0.0.1/secret", "file:///secret", "http://me:secret@127.0.0.1/"])
def test_a_webhook_that_is_no_web_address_is_refused_and_not_quoted(url):
    with pytest.raises(InputError, match="--alarm-webhook") as error:
        opened(None, alarm_webhook=url)
    assert "secret" not in str(error.value)


def test_a_callback_hears_of_an_alarm_once_it_is_saved_and_cannot_fail_the_answer(tmp_path, caplog):
    heard = []

    def callback(alarm):
        heard.append((alarm.client, alarm.action, engine.state.account("eve").alarm))
        raise OSError

    with opened(tmp_path, on_alarm="throttle", alarm_callback=callback) as engine:
        accuse(engine, "eve")
    assert heard == [("eve", "throttle", "Why.")] and "alarm_callback failed" in caplog.text


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_that_closes_the_state_leaves_its_parents_session_alone(database):
    with closing(State(database.new_state())) as state:
        session = state.execute("SELECT pg_backend_pid()")
        if (child := os.fork()) == 0:
            state.close()
            os._exit(0)
        os.waitpid(child, 0)
        assert state.execute("SELECT pg_backend_pid()") == session


@pytest.mark.slow
def test_a_database_with_no_encoding_of_its_own_keeps_any_name(database):
    """That is what a machine with no locale creates, as many containers are."""
    with closing(State(url := database.new_state())) as state:
        state.execute("CREATE DATABASE bare ENCODING 'SQL_ASCII' TEMPLATE template0")
    with opened(url.partition("/postgres?")[0] + "/bare", quota=1) as engine:
        assert [ask(engine, "Ünal 株式会社") for _ in range(2)] == [1, 0]
