"""Listening on a port until told to stop, and closing connections that send nothing or too slowly."""

import asyncio
import logging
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

from cloneward.defenses.decoy.defense import Decoy
from cloneward.defenses.hardened import Hardened
from cloneward.devices import choose_device
from cloneward.errors import IncompleteError, InputError
from cloneward.exporting.export import SQUASHED, graph_to_serve
from cloneward.loading.load import assumption
from cloneward.options.serving import OWNER_TOKEN_VARIABLE, ServeOptions
from cloneward.serving.app import create_app
from cloneward.targets.base import Target
from cloneward_runtime.monitor import NO_MONITOR, NO_SKETCHES, Monitor

HEAD_SECONDS = 10
"""For a request's headers to arrive, or for a caller to read some of its reply."""
IDLE_SECONDS = 620
"""Between requests. A load balancer must be the one to close, and Google Cloud's waits 600 seconds."""
SHUTDOWN_SECONDS, LAST_UPLOAD_SECONDS = 20, 2
_LONGEST_HEAD = 2**17
_MOST_CONNECTIONS, _OTHER_FILES = 10_000, 128
_STOPS = ("SIGINT", "SIGTERM", "SIGBREAK")
"""The last is how one program stops another on Windows."""


def serve(target: Target, options: ServeOptions, on_ready: Callable[[str], None]) -> None:
    """Answer until SIGINT or SIGTERM, and finish the requests in hand. `on_ready` gets the model's URL."""
    if (moved := target.on(choose_device(options.device))).device != target.device:
        target = moved  # a guard stays beside a model that cannot move
    target.answer(torch.zeros(1, *target.shape))  # a model that cannot answer fails here, not on a caller
    app = create_app(target, options, None if options.mark_clients else graph_to_serve(target))
    warnings = list(_warnings(target, app.state.monitor, options))
    if app.state.made_token:
        warnings.append(
            f"For this run, the owner's token for /dashboard and /metrics is {app.state.made_token}. "
            f"To choose one that lasts, set {OWNER_TOKEN_VARIABLE}."
        )
    server = uvicorn.Server(configure(app))

    def stop(number: int, frame: object) -> None:
        server.force_exit = server.should_exit and number == signal.SIGINT
        server.should_exit = True

    with _listen(options) as listener, ExitStack() as restoring:
        if threading.current_thread() is threading.main_thread():  # no other can catch a signal
            for number in (each for each in signal.Signals if each.name in _STOPS):
                restoring.callback(signal.signal, number, signal.signal(number, stop))
        for warning in warnings:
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


def _warnings(target: Target, monitor: Monitor | None, options: ServeOptions) -> Iterator[str]:
    yield from filter(None, (assumption(target), *target.notes))
    if isinstance(target, Hardened) and isinstance(target.defense, Decoy) and target.defense.mode == "count":
        yield (
            f"{target.name} was hardened with decoy:mode=count, so nothing is defended: the gate only "
            "counts, and the images that it rejects are answered like any others."
        )
    if target.shape.is_photo and target.resizing is None:
        yield SQUASHED.format(target.shape)
    if monitor is None:
        if options.names_clients:
            yield NO_MONITOR.format(target.name)
    elif not options.names_clients:
        yield "Callers are not told apart, so they are watched as one. Give --clients or --client-header."
    elif not monitor.notices_variations:
        yield NO_SKETCHES.format(target.name)
    if options.names_clients and options.state is None:
        folder = options.state_place
        yield (
            f"Counts, quotas and alarms are kept in {folder}. Give --state to choose the folder."
            if folder
            else "Counts and alarms will be forgotten when the server stops. Give --state to keep them."
        )


def _listen(options: ServeOptions) -> socket.socket:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        listener = socket.create_server((options.host, options.port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else "there is no such address"
        raise InputError(
            f"Cannot listen on {options.host} port {options.port}: {reason}. Choose another --host or --port."
        ) from error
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
    _timer: asyncio.TimerHandle | None = None
    _head_bytes: int | None = None
    heard = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.heard = time.monotonic()
        self._start_timer(HEAD_SECONDS)
        if len(self.connections) > _most_connections():
            # Refusing the newcomer would let stalled connections keep everyone out.
            idle = [
                each for each in self.connections if isinstance(each, _TimedProtocol) and each.awaits_caller
            ]
            quietest = min(idle, key=lambda each: each.heard)
            self.connections.discard(quietest)
            quietest.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    @property
    def awaits_caller(self) -> bool:
        return self._timer is not None or self._is_uploading

    @property
    def _is_uploading(self) -> bool:
        return self.cycle is not None and self.cycle.more_body and not self.cycle.response_complete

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
        self._start_timer(HEAD_SECONDS)

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self._stop_timer()
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()  # type: ignore[no-untyped-call,unused-ignore]
        if self.cycle.response_complete or self.transport.get_write_buffer_size():
            self._await_next()

    def shutdown(self) -> None:
        super().shutdown()
        self.loop.call_later(LAST_UPLOAD_SECONDS, self._abort_if_stalled)

    def _abort_if_stalled(self) -> None:
        if self.awaits_caller:
            self.transport.abort()

    def _await_next(self) -> None:
        is_idle = self._head_bytes is None and not self.transport.get_write_buffer_size()
        self._start_timer(IDLE_SECONDS if is_idle else HEAD_SECONDS)

    def _start_timer(self, seconds: float) -> None:
        self._stop_timer()
        self._timer = self.loop.call_later(seconds, self._expire, self.transport.get_write_buffer_size())

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _expire(self, unsent: int) -> None:
        if self.transport.get_write_buffer_size() < unsent:
            self._await_next()
        else:
            self.transport.abort()
