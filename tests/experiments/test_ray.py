"""A real Ray cluster of two nodes on loopback."""

import json
import os
import secrets
import shutil
import socket
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE

import psutil
import pytest

import cloneward

GRID = """
[grid]
data = "toy"
target = { arch = "lenet5-fifth", epochs = 10 }
defense = ["none", "randp"]
attack = "procedural"
clone = "lenet5-fifth"
budget = 500
seed = [0, 1, 2]
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        for member in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


@pytest.fixture
def cluster():
    home = Path(tempfile.mkdtemp(prefix="ray"))  # short, since socket paths are limited in length
    # Without this file Ray asks the clouds' metadata addresses where it is, even with usage stats off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    environment = os.environ | {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
        "RAY_health_check_initial_delay_ms": "0",
        "RAY_health_check_period_ms": "1000",
    }
    script = Path(__file__).parents[1] / "peers" / "ray_nodes.py"
    nodes = psutil.Popen([sys.executable, script], env=environment, stdin=PIPE, stdout=PIPE)
    try:
        address, second = json.loads(nodes.stdout.readline())
        yield address, environment, psutil.Process(second)
    finally:
        kill_tree(nodes)
        nodes.communicate()
        shutil.rmtree(home, ignore_errors=True)


def busy_worker(node):
    for child in node.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if child.cmdline() and child.cmdline()[0].startswith("ray::_work"):
                return child
    return None


@pytest.mark.peer
def test_two_nodes_give_the_local_scores_though_one_is_killed(cluster, data_dir, tmp_path):
    address, environment, second_node = cluster
    (tmp_path / "grid.toml").write_text(GRID)
    out = tmp_path / "ray"
    command = [
        "run",
        tmp_path / "grid.toml",
        "--out",
        out,
        "--data-dir",
        data_dir,
        "--cache",
        tmp_path / "cache",
    ]
    driver = psutil.Popen([sys.executable, "-m", "cloneward", *command, "--ray", address], env=environment)
    try:
        wait_until(lambda: list(out.glob("audits/*/work/procedural*.json")) or driver.poll() is not None)
        wait_until(lambda: busy_worker(second_node), 60)
        kill_tree(second_node)
        assert driver.wait(240) == 0
    finally:
        kill_tree(driver)

    local = cloneward.run(
        tmp_path / "grid.toml", tmp_path / "local", data_dir=data_dir, cache=tmp_path / "other"
    )
    remote = json.loads((out / "result.json").read_text())["observations"]
    scores = [(seen["measure"], seen["value"]) for seen in remote if seen["measure"] != "seconds"]
    assert scores == [(seen.measure, seen.value) for seen in local.observations if seen.measure != "seconds"]
    assert sum(measure == "accuracy" for measure, _ in scores) == 6


def test_an_address_where_nothing_listens_is_refused_at_once(tmp_path):
    (tmp_path / "grid.toml").write_text(GRID)
    with pytest.raises(cloneward.InputError, match="No Ray cluster answers"):
        cloneward.run(tmp_path / "grid.toml", tmp_path / "out", ray=f"127.0.0.1:{free_port()}")
