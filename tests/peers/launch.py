"""Servers in processes of their own, on loopback, for the length of a `with` block."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import httpx

HERE = Path(__file__).parent
PEER_BIN = HERE.parents[1] / ".venv-peers" / "bin"
HOST = "127.0.0.1"
NO_TELEMETRY = {"OTEL_SDK_DISABLED": "true", "ORT_DISABLE_TELEMETRY": "1"}
MODEL_PATH = "/v2/models/model"


class Server(NamedTuple):
    port: int
    pid: int

    @property
    def url(self):
        return f"http://{HOST}:{self.port}{MODEL_PATH}"


def mlserver(model, folder, kind="Onnx"):
    """`folder` gets its settings and its log."""
    parameters = {"uri": str(model.resolve())}
    runtime = {"name": "model", "implementation": f"mlserver_runtime.{kind}", "parameters": parameters}
    (folder / "model-settings.json").write_text(json.dumps(runtime))
    return mlserver_in(folder, HERE)


def mlserver_in(folder, imports):
    """`folder` has the model's settings, and `imports` is one more folder to import from."""
    http, grpc, metrics = _free_ports(3)
    settings = {"host": HOST, "http_port": http, "grpc_port": grpc, "metrics_port": metrics}
    # With workers, MLServer 1.7.1 never becomes ready.
    (folder / "settings.json").write_text(json.dumps(settings | {"parallel_workers": 0, "debug": False}))
    return _running([PEER_BIN / "mlserver", "start", folder], http, folder, PYTHONPATH=str(imports))


def cloneward_server(model, folder, *flags, token=""):
    (port,) = _free_ports(1)
    command = [sys.executable, "-m", "cloneward", "serve", model.resolve(), "--host", HOST, "--port", port]
    return _running([*command, *flags], port, folder, CLONEWARD_TOKEN=token)


def _free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def _running(command, port, folder, **variables):
    log = folder / f"server-{port}.log"
    environment = os.environ | {"OMP_NUM_THREADS": "1", **NO_TELEMETRY, **variables}
    with log.open("wb") as stream:
        process = subprocess.Popen(
            [*map(str, command)], cwd=folder, env=environment, stdout=stream, stderr=stream
        )
    try:
        server, deadline = Server(port, process.pid), time.monotonic() + 180
        with httpx.Client(trust_env=False) as client:
            while not _is_ready(client, server):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"The server did not start:\n{log.read_text()[-3000:]}")
                time.sleep(0.2)
        yield server
    finally:
        process.terminate()
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            process.kill()


def _is_ready(client, server):
    try:
        return client.get(f"{server.url}/ready").status_code in (200, 401)  # which wants a token
    except httpx.TransportError:
        return False
