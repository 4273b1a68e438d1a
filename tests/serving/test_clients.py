import hashlib
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from loopback import receiver, serving
from toy import toy_images

import cloneward
from cloneward.errors import InputError
from cloneward.options.serving import ServeOptions
from cloneward.randomness import generator
from cloneward.serving.app import Service
from cloneward.serving.clients import read_clients
from cloneward_runtime import engine
from cloneward_runtime.state import State

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[1] / "fixtures"
HONEST = toy_images(40, 7).floats()
FOREIGN = torch.rand(40, 1, 16, 16, generator=generator(0))
OWNER = {"Authorization": "Bearer open-sesame"}


@pytest.fixture(autouse=True)
def owners_token(monkeypatch):
    monkeypatch.setenv("CLONEWARD_TOKEN", "open-sesame")


@pytest.fixture(scope="module")
def gated():
    return cloneward.load(FIXTURES / "watermark-4.safetensors")


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=datetime(2027, 1, 31, 23, tzinfo=UTC).timestamp())
    monkeypatch.setattr(engine, "time", SimpleNamespace(time=lambda: clock.now))
    return clock


def send(server, who, images=HONEST[:1]):
    headers = who if isinstance(who, dict) else {**OWNER, "X-Client": who.encode()}
    return server.post("/v1/models/model:predict", json={"instances": images.tolist()}, headers=headers)


def listed(server):
    return {row.pop("name"): row for row in server.get("/clients", headers=OWNER).json()}


def bearer(token):
    return {"Authorization": f"Bearer {token}".strip()}


def test_a_token_is_kept_as_a_hash_opens_only_the_clients_routes_and_can_be_replaced(target, tmp_path):
    file = tmp_path / "clients.json"
    first = cloneward.token("Ann <&> Co", file, quota=5)
    assert first not in file.read_text() and hashlib.sha256(first.encode()).hexdigest() in file.read_text()
    with serving(target, clients=file) as server:
        assert [send(server, who).status_code for who in (bearer(first), bearer("x"), {})] == [200, 401, 401]
        for path in ("/metrics", "/clients"):
            statuses = [server.get(path, headers=who).status_code for who in (bearer(first), {}, OWNER)]
            assert statuses == [403, 401, 200]
        second, _ = cloneward.token("Ann <&> Co", file), cloneward.token("idle", file)
        assert [send(server, bearer(token)).status_code for token in (second, first)] == [200, 401]
        assert listed(server) == {
            "Ann <&> Co": {"images": 2, "alarm": False, "this_period": 2},
            "idle": {"images": 0, "alarm": False},
        }
        intact = file.read_text()
        file.write_text("{")
        assert [send(server, bearer(token)).status_code for token in (first, second)] == [503, 503]
        file.write_text(intact)
        assert cloneward.token("Ann <&> Co", file, revoke=True) == ""
        assert [send(server, bearer(token)).status_code for token in (first, second, "")] == [401] * 3
    assert read_clients(file)[0].quota == 5


def test_a_gateway_must_name_one_client_who_is_never_the_owner(target, monkeypatch):
    with serving(target, client_header="X-Client") as server:
        assert send(server, "Zoë").status_code == 200 and list(listed(server)) == ["Zoë"]
        assert send(server, {"X-Client": "ann"}).status_code == 401
        assert send(server, OWNER).status_code == send(server, "x" * 201).status_code == 400
        twice = [*OWNER.items(), ("X-Client", "forged"), ("X-Client", "ann")]
        assert server.get("/v2", headers=twice).status_code == 400
        assert server.get("/metrics", headers={**OWNER, "X-Client": "ann"}).status_code == 403
    monkeypatch.delenv("CLONEWARD_TOKEN")
    with serving(target, client_header="X-Client") as server:
        assert send(server, {"X-Client": "ann"}).status_code == 200
        assert server.get("/clients").status_code == 401


def test_a_rate_limit_and_a_quota_say_when_to_come_back(target, clock, tmp_path):
    def outcome(reply):
        return reply.status_code, reply.headers.get("Retry-After")

    with serving(target, client_header="X-Client", rate_limit=2, quota=12, state=tmp_path) as server:
        assert [outcome(send(server, "ann")) for _ in range(3)] == [(200, None), (200, None), (429, "1")]
        assert outcome(send(server, "bob", HONEST[:10])) == (200, None)
        assert outcome(send(server, "bob")) == (429, "5")
        clock.now += 600
        broken = server.post("/predictions/model", content=b"text", headers={**OWNER, "X-Client": "bob"})
        assert broken.status_code == 400 and outcome(send(server, "bob", HONEST[:3])) == (429, "3000")
        assert outcome(send(server, "bob", HONEST[:2])) == (200, None)
        clock.now += 3000
        assert outcome(send(server, "bob", HONEST[:12])) == (200, None)


@pytest.mark.parametrize(
    ("action", "statuses"), [("log", [200] * 3), ("throttle", [200, 200, 429]), ("block", [403] * 3)]
)
def test_an_alarm_is_logged_in_words_acts_on_that_client_alone_and_can_be_cleared(
    gated, caplog, tmp_path, action, statuses
):
    with serving(gated, client_header="X-Client", on_alarm=action, state=tmp_path) as server:
        replies = [send(server, "e\u202eve", images) for images in (FOREIGN, HONEST[:1], HONEST[1:2])]
        assert [reply.status_code for reply in replies] == statuses
        assert send(server, "ann", HONEST).status_code == 200
        assert {name: row["alarm"] for name, row in listed(server).items()} == {
            "ann": False,
            "e\u202eve": True,
        }
        assert "cloneward_alarms_total 1.0" in server.get("/metrics", headers=OWNER).text
        cleared = [server.delete("/alarms", params={"client": "e\u202eve"}, headers=OWNER) for _ in range(2)]
        assert [reply.status_code for reply in cleared] == [200, 404]
        assert send(server, "e\u202eve").status_code == 200
    assert r"Alarm for the client 'e\u202eve'" in caplog.text and "were unlike the owner's" in caplog.text


def test_a_webhook_that_is_slow_gets_the_alarm_and_delays_no_answer(gated, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with (
        receiver() as (url, posts, may_answer),
        serving(gated, client_header="X-Client", alarm_webhook=url) as server,
    ):
        assert send(server, "eve", FOREIGN).status_code == send(server, "eve").status_code == 200
        evidence = listed(server)["eve"]["evidence"]
        assert posts.empty()
        may_answer.set()
        assert posts.get(timeout=10)[1]["evidence"] == evidence


def test_a_request_that_can_never_fit_is_not_told_to_come_back(gated, tmp_path):
    with serving(gated, client_header="X-Client", on_alarm="throttle", quota=39, state=tmp_path) as server:
        assert send(server, "eve", FOREIGN[:30]).status_code == 200
        for reply, cause in [
            (send(server, "eve", HONEST[:2]), "throttled"),
            (send(server, "ann", HONEST), "quota"),
        ]:
            assert reply.status_code == 413 and cause in reply.text and "Retry-After" not in reply.headers


@pytest.mark.parametrize(
    ("options", "size", "answered"),
    [({"on_alarm": "throttle"}, 40, 1), ({"on_alarm": "block"}, 40, 0), ({"quota": 7}, 3, 2)],
)
def test_limits_hold_for_requests_that_were_admitted_together(
    gated, tmp_path, monkeypatch, options, size, answered
):
    answer, release = gated.outputs, threading.Event()
    monkeypatch.setitem(vars(gated), "outputs", lambda *given: release.wait(60) and answer(*given))
    with (
        serving(gated, client_header="X-Client", state=tmp_path, **options) as server,
        ThreadPoolExecutor(6) as pool,
    ):
        replies = [pool.submit(send, server, "eve", FOREIGN[:size]) for _ in range(6)]
        while "in_flight 6.0" not in server.get("/metrics", headers=OWNER).text:
            assert not wait(replies, 0.01).done
        release.set()
        assert sum(reply.result().status_code == 200 for reply in replies) == answered
        assert listed(server)["eve"].get("this_period", 0) == answered * size


def test_servers_that_count_days_and_months_share_one_count(target, tmp_path, clock):
    options = {"client_header": "X-Client", "state": tmp_path, "quota": 4}
    clock.now -= 86_400
    with serving(target, quota_period="day", **options) as daily, serving(target, **options) as monthly:
        assert [send(server, "ann").status_code for server in [daily, monthly] * 3] == [200] * 4 + [429] * 2
        clock.now += 86_400
        assert [send(server, "ann").status_code for server in (daily, monthly)] == [200, 429]


def test_a_quota_outlives_the_server_with_no_flag_and_counts_what_came_before_it(target, tmp_path):
    file = tmp_path / "clients.json"
    ann = bearer(cloneward.token("ann", file))
    with serving(target, clients=file) as server:
        assert send(server, ann, HONEST[:3]).status_code == 200
    assert cloneward.token("ann", file, quota=4) == ""
    with serving(target, clients=file) as server:
        assert [send(server, ann).status_code for _ in range(2)] == [200, 429]


def test_a_raised_rate_limit_shrinks_the_debt(target, tmp_path, clock):
    file = tmp_path / "clients.json"
    ann = bearer(cloneward.token("ann", file, rate_limit=0.01))
    with serving(target, clients=file) as server:
        assert send(server, ann, HONEST).status_code == 200
        assert send(server, ann).headers["Retry-After"] == "4000"
        cloneward.token("ann", file, rate_limit=40)
        clock.now += 1
        assert send(server, ann).status_code == 200


def test_health_answers_while_another_server_holds_the_state(target, tmp_path):
    with (
        serving(target, client_header="X-Client", quota=5, state=tmp_path) as server,
        ThreadPoolExecutor() as pool,
    ):
        with State(tmp_path).transaction():
            waiting = pool.submit(send, server, "ann")
            wait([waiting], 0.3)
            assert server.get("/ping", timeout=5).status_code == 200 and not waiting.done()
        assert waiting.result().status_code == 200


def test_evidence_is_on_disk_before_the_reply_so_two_servers_and_a_kill_lose_none(gated, tmp_path):
    images, options = torch.cat([HONEST[:5], FOREIGN]), {"client_header": "X-Client"}
    with serving(gated, **options) as server:
        send(server, "eve", images)
        alone = listed(server)["eve"]
    options["state"] = tmp_path / "live"
    with serving(gated, **options) as one, serving(gated, **options) as two:
        for number, image in enumerate(images.split(1)):
            send((one, two)[number % 2], "eve", image)
        shutil.copytree(tmp_path / "live", tmp_path / "killed")
    eve = State(tmp_path / "killed").account("eve")
    assert (eve.images, eve.alarm, eve.alarm_after) == (45, alone["evidence"], alone["alarm_after"])


def test_the_stored_clients_and_state_open(gated, tmp_path):
    shutil.copy(FIXTURES / "clients-1.sqlite", tmp_path / "clients.sqlite")
    with serving(gated, clients=FIXTURES / "clients-1.json", state=tmp_path, on_alarm="block") as server:
        assert [send(server, bearer(f"token of {name}")).status_code for name in ("ann", "eve")] == [200, 403]
        assert listed(server)["ann"]["images"] == 11


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_of_clients_may_be_saved_again_by_an_editor(tmp_path, encoding):
    (tmp_path / "file").write_text((FIXTURES / "clients-1.json").read_text(), encoding, newline="\r\n")
    assert read_clients(tmp_path / "file") == read_clients(FIXTURES / "clients-1.json")


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"format": 2}, "Upgrade"),
        ({"clients": [{"name": "ann", "token": "secret"}]}, r"clients\.0\.token"),
        ({"clients": [{"name": "ann"}, {"name": "ann"}]}, "same name"),
        ([], "not a file of clients"),
    ],
)
def test_a_wrong_file_of_clients_is_refused_and_left_alone(tmp_path, stored, message):
    (file := tmp_path / "file").write_text(json.dumps(stored))
    with pytest.raises(InputError, match=message):
        cloneward.token("bob", file)
    assert json.loads(file.read_text()) == stored


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quota": 5}, "--quota acts on each client"),
        ({"client_header": "X", "on_alarm": "block"}, "would never act"),
        ({"client_header": "X", "mark_clients": True}, "needs a watermark"),
        ({"client_header": "X", "clients": "file"}, "not both"),
        ({"client_header": "X", "quota": 5}, "A restart would reset"),
        ({"state": __file__}, "choose another --state"),
    ],
)
def test_a_flag_that_could_not_act_is_refused(target, options, message):
    with pytest.raises(InputError, match=message):
        Service(target, ServeOptions.parse(options))
