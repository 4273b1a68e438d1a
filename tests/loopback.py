"""Servers on a free loopback port, for the length of a `with` block."""

import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import Queue

import httpx
import uvicorn

from cloneward.options.serving import ServeOptions
from cloneward.serving.app import Service
from cloneward.serving.server import configure


@contextmanager
def serving(target, **options):
    """A client of cloneward's own server."""
    server = uvicorn.Server(configure(Service(target, ServeOptions(**options))))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with httpx.Client(base_url=url, timeout=60, trust_env=False, verify=False) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def receiver(*statuses):
    """A webhook that answers with those statuses, and then with 200. Each post waits for `may_answer`."""
    statuses, posts, may_answer = list(statuses), Queue(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            may_answer.wait(10)
            self.send_response(status := statuses.pop(0) if statuses else 200)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            posts.put((status, body))

        def do_GET(self):
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/secret-path", posts, may_answer
        server.shutdown()
