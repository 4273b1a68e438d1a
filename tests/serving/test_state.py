import shutil
import sqlite3
import threading
from contextlib import closing

import pytest
import torch
from loopback import serving

from cloneward.errors import InputError
from cloneward.serving import app
from cloneward_runtime.state import State

HEALTH = ("/ping", "/v2/health/ready", "/v2/models/model/ready")


@pytest.fixture(autouse=True)
def quick_checks(monkeypatch):
    monkeypatch.delenv("CLONEWARD_TOKEN", raising=False)
    monkeypatch.setenv("CLONEWARD_OWNER_TOKEN", "mine")
    monkeypatch.setattr(app, "_RECHECK_SECONDS", 0)


@pytest.fixture
def server(target, tmp_path):
    with serving(target, client_header="X-Client", quota=1000, state=tmp_path) as server:
        yield server


def send(server, count=1):
    images = {"instances": torch.zeros(count, 1, 16, 16).tolist()}
    return server.post("/v1/models/model:predict", json=images, headers={"X-Client": "ann"}).status_code


def health(server):
    return {server.get(path).status_code for path in HEALTH}


def charged(server):
    return server.get("/clients", headers={"Authorization": "Bearer mine"}).json()[0]["this_period"]


def edit(folder, statement, *values):
    with closing(sqlite3.connect(folder / "clients.sqlite")) as database, database:
        database.execute(statement, values)


def test_a_copy_of_the_one_file_is_whole_while_the_server_runs(server, tmp_path):
    assert send(server, 3) == send(server, 2) == 200
    for timer in [thread for thread in threading.enumerate() if isinstance(thread, threading.Timer)]:
        timer.join(5)
    (copy := tmp_path / "copy").mkdir()
    shutil.copy(tmp_path / "clients.sqlite", copy)
    assert State(copy).account("ann").this_month == 5


def test_a_full_disk_charges_nothing_and_shows_in_the_health(server):
    resource = pytest.importorskip("resource")
    assert send(server, 2) == 200 and health(server) == {200}
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        seen = send(server, 5), health(server), server.get("/v2/health/live").status_code
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert seen == (503, {503}, 200)
    assert health(server) == {200} and send(server) == 200 and charged(server) == 3


@pytest.mark.parametrize(
    "damage", ["UPDATE cloneward_clients SET this_month = 'many'", "DROP TABLE cloneward_clients"]
)
def test_a_damaged_state_answers_nobody_and_says_so(server, tmp_path, damage):
    assert send(server) == 200
    edit(tmp_path, damage)
    assert (send(server), health(server)) == (503, {503})
    with pytest.raises(InputError, match="Restore it"):
        State(tmp_path)


def test_a_model_that_fails_on_every_image_is_not_ready(server, target, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(vars(target), "answer", lambda images: 1 / 0)
        assert (send(server), health(server)) == (500, {503})
    assert (health(server), send(server), charged(server)) == ({200}, 200, 1)


def test_an_empty_state_is_refused_and_not_taken_for_the_current_folder(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="--state is empty"), serving(target, state=""):
        pass
