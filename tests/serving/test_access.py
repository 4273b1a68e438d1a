import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from loopback import serving

import cloneward
from cloneward.errors import InputError
from cloneward.options.serving import ServeOptions
from cloneward.serving.access import Access
from cloneward.serving.clients import read_clients, token_hash
from cloneward_runtime.errors import RequestError

OWNERS_ROUTES = [("GET", "/metrics"), ("GET", "/clients"), ("DELETE", "/alarms?client=")]
OWNERS_ROUTES += [("GET", "/alarms"), ("PUT", "/blocks?client=a"), ("DELETE", "/evidence?client=a")]
OWNERS_ROUTES += [("GET", "/dashboard")]


@pytest.fixture(autouse=True)
def no_tokens(monkeypatch):
    monkeypatch.delenv("CLONEWARD_TOKEN", raising=False)
    monkeypatch.delenv("CLONEWARD_OWNER_TOKEN", raising=False)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "clients.json"


def bearer(token):
    return {"Authorization": f"Bearer {token}"} if token else {}


def send(server, token):
    image = {"instances": torch.zeros(1, 1, 16, 16).tolist()}
    return server.post("/v1/models/model:predict", json=image, headers=bearer(token))


def owners_routes(server, token):
    return [server.request(*route, headers=bearer(token)).status_code for route in OWNERS_ROUTES]


@pytest.mark.parametrize(("shared", "refusal"), [("", 401), ("shared", 403)])
def test_callers_with_no_names_cannot_open_the_owners_routes(target, monkeypatch, shared, refusal):
    monkeypatch.setenv("CLONEWARD_TOKEN", shared)
    with serving(target) as server:
        assert send(server, shared).status_code == 200
        assert owners_routes(server, shared) == [refusal] * 7
    monkeypatch.setenv("CLONEWARD_OWNER_TOKEN", "mine")
    with serving(target) as server:
        assert owners_routes(server, shared) == [refusal] * 7
        assert owners_routes(server, "mine") == [200, 200, 404, 200, 200, 200, 200]


def test_the_owners_token_cannot_be_the_one_that_callers_share(monkeypatch):
    monkeypatch.setenv("CLONEWARD_TOKEN", "same")
    monkeypatch.setenv("CLONEWARD_OWNER_TOKEN", "same")
    with pytest.raises(InputError, match="another value"):
        Access(ServeOptions())


def test_a_challenge_follows_rfc_6750(target, file):
    token = cloneward.token("ann", file)
    with serving(target, clients=file) as server:
        replies = send(server, ""), send(server, "wrong"), server.get("/metrics", headers=bearer(token))
    assert [reply.headers["WWW-Authenticate"] for reply in replies] == [
        'Bearer realm="cloneward"',
        'Bearer realm="cloneward", error="invalid_token"',
        'Bearer realm="cloneward", error="insufficient_scope"',
    ]


@pytest.mark.parametrize(
    "spoil", [Path.unlink, lambda file: file.write_text(""), lambda file: file.write_text('{"format": 2}')]
)
def test_a_file_that_cannot_be_read_admits_nobody_until_it_is_mended(target, file, spoil, caplog):
    token = cloneward.token("ann", file)
    intact = file.read_bytes()
    with serving(target, clients=file) as server:
        spoil(file)
        assert [server.get(path).status_code for path in ("/ping", "/v2/health/ready")] == [503, 503]
        assert send(server, token).status_code == 503 and server.get("/v2/health/live").status_code == 200
        file.write_bytes(intact)
        assert send(server, token).status_code == server.get("/ping").status_code == 200
    assert caplog.text.count("No client is admitted") == 1


def test_a_token_that_is_revoked_through_a_link_stops_at_once(target, file):
    token, link = cloneward.token("ann", file), file.with_name("link.json")
    link.symlink_to(file)
    with serving(target, clients=file) as server:
        assert send(server, token).status_code == 200
        cloneward.token("ann", link, revoke=True)
        assert send(server, token).status_code == 401 and link.is_symlink()


def test_a_revoked_token_does_not_pass_while_the_owners_thread_reads_the_change(file, monkeypatch):
    headers, is_reading = {"authorization": f"Bearer {cloneward.token('ann', file)}"}, threading.Event()
    checker = Access(ServeOptions(clients=file))
    cloneward.token("ann", file, revoke=True)
    slowly = lambda path: is_reading.set() or time.sleep(0.1) or read_clients(path)  # noqa: E731
    monkeypatch.setattr("cloneward.serving.access.read_clients", slowly)
    threading.Thread(target=checker.listed).start()
    is_reading.wait(10)
    with pytest.raises(RequestError, match="your token"):
        checker.caller(headers)


def test_a_file_with_a_second_hard_link_is_not_changed(file):
    token = cloneward.token("ann", file)
    file.with_name("served.json").hardlink_to(file)
    with pytest.raises(InputError, match="hard links"):
        cloneward.token("ann", file, revoke=True)
    assert read_clients(file)[0].sha256 == token_hash(token)


@pytest.mark.skipif(
    sys.platform != "linux", reason="/proc shows a replaced file, as a container's mount does"
)
def test_a_mount_of_the_replaced_file_admits_nobody(target, file, tmp_path):
    token = cloneward.token("ann", file)
    with (
        file.open() as held,
        serving(target, clients=f"/proc/self/fd/{held.fileno()}", state=tmp_path) as server,
    ):
        assert send(server, token).status_code == 200
        cloneward.token("ann", file, revoke=True)
        assert send(server, token).status_code == 503


@pytest.mark.skipif(os.name == "nt", reason="Windows has no modes")
def test_whoever_could_read_the_file_still_can(file):
    cloneward.token("ann", file)
    assert file.stat().st_mode & 0o777 == 0o600
    owner = (4321, 8765) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    shutil.chown(file, *owner)
    file.chmod(0o640)
    cloneward.token("ann", file, revoke=True)
    assert (file.stat().st_uid, file.stat().st_gid, file.stat().st_mode & 0o777) == (*owner, 0o640)


def test_a_rename_waits_for_a_reader_as_windows_needs(file, monkeypatch):
    replace, refusals = Path.replace, [PermissionError(13, "Access is denied")] * 2

    def busy(*paths):
        if refusals:
            raise refusals.pop()
        return replace(*paths)

    monkeypatch.setattr(Path, "replace", busy)
    assert token_hash(cloneward.token("ann", file)) == read_clients(file)[0].sha256


def test_new_limits_leave_the_token_as_it_is(file, caplog):
    token = cloneward.token("z", file, rate_limit=2)
    command = [sys.executable, "-m", "cloneward", "token", "z", "--clients", file, "--quota", "1.5k"]
    said = subprocess.run(command, capture_output=True, text=True, check=True)
    assert said.stdout == "" and "left its token" in said.stderr
    assert [(z.sha256, z.quota, z.rate_limit) for z in read_clients(file)] == [(token_hash(token), 1500, 2)]
    assert cloneward.token("z", file) != token and "earlier token of 'z' no longer works" in caplog.text
    cloneward.token("z", file, revoke=True)
    assert cloneward.token("z", file, quota=5) == "" and read_clients(file)[0].sha256 is None


def test_a_mistyped_name_does_not_pass_for_a_new_token(file, caplog):
    cloneward.token("thiéf", file)
    for name in ("Thiéf", "thiéf ", "thie\u0301f"):
        with pytest.raises(InputError, match="has the client 'thiéf'"):
            cloneward.token(name, file)
    cloneward.token("thief", file)
    assert "Any token of 'thiéf' stays valid" in caplog.text and len(read_clients(file)) == 2
