import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from loopback import serving
from programs import PASSWORD
from toy import toy_images

import cloneward

pytestmark = pytest.mark.slow

MODEL = Path(__file__).parents[1] / "fixtures" / "watermark-4.safetensors"
BODY = {"instances": toy_images(1, 7).floats().tolist()}
OWNER = {"Authorization": "Bearer mine"}
QUOTA, CALLERS = 120, 4


def send(server):
    try:
        return server.post("/v1/models/model:predict", json=BODY, headers={"X-Client": "ann"}).status_code
    except httpx.TransportError:
        return None


def test_two_servers_keep_a_quota_through_a_kill_and_a_restart_of_the_database(database, monkeypatch, caplog):
    monkeypatch.delenv("CLONEWARD_TOKEN", raising=False)
    monkeypatch.setenv("CLONEWARD_OWNER_TOKEN", "mine")
    url, statuses = database.new_state(), Counter()
    flags = ["--port", "0", "--client-header", "X-Client", "--quota", str(QUOTA), "--state", url]
    command = [sys.executable, "-m", "cloneward", "serve", MODEL, *flags]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process,
        serving(cloneward.load(MODEL), client_header="X-Client", quota=QUOTA, state=url) as one,
        ThreadPoolExecutor(CALLERS) as pool,
    ):
        try:
            address = next(word for line in process.stdout for word in line.split() if "http://" in word)
            with httpx.Client(base_url=address.partition("/v2")[0], timeout=60, trust_env=False) as two:
                statuses.update(pool.map(send, [one, two] * 15))
                database.crash()
                down = send(one), send(two), one.get("/ping").status_code
                database.start()
                assert down == (503, 503, 503) and send(one) == send(two) == 200
                statuses[200] += 2
                assert one.get("/clients", headers=OWNER).json()[0]["this_period"] == statuses[200] == 32
                replies = pool.map(send, [one, two] * 20)
                statuses.update(next(replies) for _ in range(10))
                process.kill()
                statuses.update(replies)
        finally:
            process.kill()
        statuses.update(pool.map(send, [one] * (QUOTA - statuses[200] + CALLERS)))
        assert one.get("/clients", headers=OWNER).json()[0]["this_period"] == QUOTA
        said = process.stdout.read() + caplog.text + one.get("/dashboard", headers=OWNER).text
    # Only a request that was in the killed server can have been counted and not answered.
    assert QUOTA - CALLERS <= statuses[200] <= QUOTA and statuses.keys() <= {200, 429, None}
    assert "Cannot use the clients' state" in said and PASSWORD not in said
