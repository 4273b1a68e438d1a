"""Listening on a port until told to stop, and closing connections that send nothing or too slowly."""

import asyncio
import logging
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any

import torch
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import HANDLED_SIGNALS

from cloneward.devices import choose_device
from cloneward.errors import IncompleteError, InputError
from cloneward.exporting.export import SQUASHED, graph_to_serve
from cloneward.loading.load import assumption
from cloneward.options.serving import OWNER_TOKEN_VARIABLE, ServeOptions
from cloneward.serving.app import Service
from cloneward.targets.base import Target
from cloneward_runtime.monitor import NO_MONITOR, NO_SKETCHES

HEAD_SECONDS = 10  # for a request's headers to arrive, or for a caller to read some of its reply
IDLE_SECONDS = 620  # a load balancer must be the one to close, and Google Cloud's waits 600 seconds
SHUTDOWN_SECONDS, LAST_UPLOAD_SECONDS = 20, 2
_LONGEST_HEAD = 2**17
_MOST_CONNECTIONS, _OTHER_FILES = 10_000, 128


def serve(target: Target, options: ServeOptions, on_ready: Callable[[str], None]) -> None:
    """Answer until SIGINT or SIGTERM, and finish the requests in hand. `on_ready` gets the model's URL."""
    if (moved := target.on(choose_device(options.device))).device != target.device:
        target = moved  # a guard stays beside a model that cannot move
    target.answer(torch.zeros(1, *target.shape))  # a model that cannot answer fails here, not on a caller
    app = Service(target, options, None if options.mark_clients else graph_to_serve(target))
    server = uvicorn.Server(configure(app))
    with _listen(options) as listener, ExitStack() as restoring:
        if threading.current_thread() is threading.main_thread():  # no other can catch a signal
            for number in HANDLED_SIGNALS:
                restoring.callback(signal.signal, number, signal.signal(number, server.handle_exit))
        for warning in _warnings(target, app, options):
            logging.getLogger(__name__).warning(warning)
        host = f"[{options.host}]" if ":" in options.host else options.host
        on_ready(f"http://{host}:{listener.getsockname()[1]}/v2/models/{options.name}")
        # This thread may run an event loop already, as in a notebook. A pool's would hold up Python's exit.
        thread = threading.Thread(target=server.run, args=([listener],), name="server", daemon=True)
        thread.start()
        try:
            while thread.is_alive():
                thread.join(0.1)  # on Windows, no signal ends a wait
            if not server.should_exit:
                raise IncompleteError("The server stopped by itself. Its log says why.")
        finally:
            server.should_exit = True


def _warnings(target: Target, service: Service, options: ServeOptions) -> Iterator[str]:
    yield from filter(None, (assumption(target), *target.notes))
    if (monitor := service.engine.monitor) and not monitor.withholds:
        reason = "the gate only counts, and the images that it rejects are answered like any others"
        yield f"{target.name} was hardened with decoy:mode=count, so nothing is defended: {reason}."
    if target.shape.is_photo and target.resizing is None:
        yield SQUASHED.format(target.shape)
    if not monitor and options.names_clients:
        yield NO_MONITOR.format(target.name)
    elif monitor and not options.names_clients:
        yield "Callers are not told apart, so they are watched as one. Give --clients or --client-header."
    elif monitor and not monitor.notices_variations:
        yield NO_SKETCHES.format(target.name)
    if options.state is None and options.state_place:
        yield f"Counts, quotas and alarms are kept in {options.state_place}. Give --state to choose where."
    elif options.state is None and options.names_clients:
        yield "Counts and alarms will be forgotten when the server stops. Give --state to keep them."
    if token := service.access.made_token:
        fix = f"To choose one that lasts, set {OWNER_TOKEN_VARIABLE}."
        yield f"For this run, the owner's token for /dashboard and /metrics is {token}. {fix}"


def _listen(options: ServeOptions) -> socket.socket:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        listener = socket.create_server((options.host, options.port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else "there is no such address"
        place = f"{options.host} port {options.port}"
        raise InputError(f"Cannot listen on {place}: {reason}. Choose another --host or --port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each small reply waits 40 ms
    return listener


def configure(app: Any) -> uvicorn.Config:
    """Return uvicorn's settings for an application, with the limits on slow callers."""
    return uvicorn.Config(
        app,
        http=_TimedProtocol,
        log_level="warning",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        ws="none",
        timeout_keep_alive=IDLE_SECONDS,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )


@cache
def _most_connections() -> int:
    with suppress(ImportError):
        import resource

        if (open_files := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) > 0:
            return min(_MOST_CONNECTIONS, max(open_files - _OTHER_FILES, open_files // 2))
    return _MOST_CONNECTIONS


class _TimedProtocol(HttpToolsProtocol):
    """While the server waits for a request's head, or for its reply to be read, a timer runs."""

    _timer: asyncio.TimerHandle | None = None
    _head_bytes: int | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.heard = time.monotonic()
        self._set_timer(HEAD_SECONDS)
        if len(self.connections) > _most_connections():
            # Refusing the newcomer would let stalled connections keep everyone out.
            idle = (each for each in self.connections if isinstance(each, _TimedProtocol) and each.is_waiting)
            quietest = min(idle, key=lambda each: each.heard)
            self.connections.discard(quietest)
            quietest.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._set_timer(None)
        super().connection_lost(exc)

    @property
    def is_waiting(self) -> bool:
        """For its caller, as it also is during an upload."""
        return bool(self._timer or (self.cycle and self.cycle.more_body and not self.cycle.response_complete))

    def data_received(self, data: bytes) -> None:
        self.heard = time.monotonic()
        super().data_received(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > _LONGEST_HEAD:
                self.transport.abort()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0
        self._set_timer(HEAD_SECONDS)

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self._set_timer(None)
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()  # type: ignore[no-untyped-call,unused-ignore]
        if self.cycle.response_complete or self.transport.get_write_buffer_size():
            self._await_next(math.inf)

    def shutdown(self) -> None:
        super().shutdown()
        self.loop.call_later(LAST_UPLOAD_SECONDS, lambda: self.transport.abort() if self.is_waiting else None)

    def _await_next(self, unsent_before: float) -> None:
        """A caller is given more time only if it has read some of its reply."""
        if (unsent := self.transport.get_write_buffer_size()) < unsent_before:
            self._set_timer(IDLE_SECONDS if self._head_bytes is None and not unsent else HEAD_SECONDS)
        else:
            self.transport.abort()

    def _set_timer(self, seconds: float | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        if seconds:
            unsent = self.transport.get_write_buffer_size()
            self._timer = self.loop.call_later(seconds, self._await_next, unsent)
