"""Listening on a port until told to stop."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from cloneward.devices import choose_device
from cloneward.errors import InputError
from cloneward.loading.load import assumption
from cloneward.monitoring.monitor import NO_MONITOR, NO_SKETCHES, Monitor
from cloneward.options.serving import TOKEN_VARIABLE, ServeOptions
from cloneward.serving.access import required_token
from cloneward.targets.base import Target


def serve(target: Target, options: ServeOptions, on_ready: Callable[[str], None]) -> None:
    """Answer until SIGINT or SIGTERM, and finish the requests in hand. `on_ready` gets the model's URL."""
    try:
        import uvicorn

        from cloneward.serving.app import create_app
        from cloneward.serving.connections import configure
    except ModuleNotFoundError as error:
        raise InputError(
            f"Serving needs {error.name}, which is part of the `serve` extra. "
            'Install it with: pip install ".[serve]"'
        ) from error

    warnings = list(_warnings(target, options))
    target = target.on(choose_device(options.device))
    app = create_app(target, options)
    target.answer(torch.zeros(1, *target.shape))  # a model that cannot answer fails here, not on a caller
    for warning in warnings:
        logging.getLogger(__name__).warning(warning)
    server = uvicorn.Server(configure(app))

    def stop(*_: object) -> None:
        server.should_exit = True

    with _listen(options) as listener, _on_signals(stop):
        host = f"[{options.host}]" if ":" in options.host else options.host
        on_ready(f"http://{host}:{listener.getsockname()[1]}/v2/models/{options.name}")
        server.run([listener])


def _warnings(target: Target, options: ServeOptions) -> Iterator[str]:
    yield from filter(None, (assumption(target), *target.notes))
    if target.shape.is_photo and target.resizing is None:
        yield (
            f"Image files are squashed to {target.shape}, as the model does not say how to resize them. "
            "Give the --resize and --crop that its audit found."
        )
    if (monitor := Monitor.of(target)) is None:
        yield from [NO_MONITOR.format(target.name)] * options.names_clients
    elif not options.names_clients:
        yield (
            "Callers are not told apart, so they are watched as one, and each can read the gate's verdicts "
            "from /metrics. Give --clients or --client-header."
        )
    elif not monitor.notices_variations:
        yield NO_SKETCHES.format(target.name)
    if options.names_clients and not required_token(options):
        yield f"Nobody can read /clients or /metrics, or clear an alarm. Set {TOKEN_VARIABLE} for that."
    if options.names_clients and options.state is None:
        yield "Quotas and alarms will be forgotten when the server stops. Give --state to keep them."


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


@contextmanager
def _on_signals(stop: Callable[..., None]) -> Iterator[None]:
    """Uvicorn raises a signal again once it has shut down. Caught here, a clean stop exits with 0."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
