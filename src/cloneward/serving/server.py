"""Listening on a port until told to stop."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from cloneward.errors import InputError
from cloneward.loading.load import assumption
from cloneward.options.serving import ServeOptions
from cloneward.targets.base import Target

SHUTDOWN_SECONDS = 20


def serve(target: Target, options: ServeOptions, on_ready: Callable[[str], None]) -> None:
    """Answer until SIGINT or SIGTERM, and finish the requests in hand. `on_ready` gets the model's URL."""
    try:
        import uvicorn

        from cloneward.serving.app import create_app
    except ModuleNotFoundError as error:
        raise InputError(
            f"Serving needs {error.name}, which is part of the `serve` extra. "
            'Install it with: pip install ".[serve]"'
        ) from error

    app = create_app(target, options)
    target.answer(torch.zeros(1, *target.shape))  # a model that cannot answer fails here, not on a caller
    for warning in filter(None, (assumption(target), *target.notes)):
        logging.getLogger(__name__).warning(warning)
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        ws="none",
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    server = uvicorn.Server(config)

    def stop(*_: object) -> None:
        server.should_exit = True

    with _listen(options) as listener, _on_signals(stop):
        host = f"[{options.host}]" if ":" in options.host else options.host
        on_ready(f"http://{host}:{listener.getsockname()[1]}/v2/models/{options.name}")
        server.run([listener])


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
