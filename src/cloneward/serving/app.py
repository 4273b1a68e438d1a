"""The routes: the Open Inference Protocol (V2), V1's `:predict`, TorchServe's, and the owner's own.

Every route that takes images leads to `Service.answer`.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from cloneward.options.serving import ServeOptions
from cloneward.serving.owner import Owner
from cloneward.serving.replies import VERSION, json_reply
from cloneward.serving.requests import Protocol
from cloneward.serving.service import Service
from cloneward.targets.base import Target
from cloneward_runtime.database import StateError
from cloneward_runtime.errors import RequestError
from cloneward_runtime.exported import Graph

_Handler = Callable[[Request], Awaitable[Response]]

_REFUSAL_SECONDS = 0.1
"""A caller who ignores Retry-After could otherwise keep the server busy with refusing."""


class _App(FastAPI):
    """Images go straight to their handler. The middleware and the router take as long as a small model."""

    inference: dict[str, _Handler]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST" and (handler := self.inference.get(scope["path"])):
            response = await handler(Request(scope, receive))
            await response(scope, receive, send)
        else:
            await super().__call__(scope, receive, send)


def create_app(target: Target, options: ServeOptions, graph: Graph | None = None) -> FastAPI:
    """Build the web application that serves one model. Any `graph` answers in its place."""
    service = Service(target, options, graph)
    access, name, owner = service.access, options.name, Owner(service, options)

    async def infer(protocol: Protocol, request: Request) -> Response:
        start = time.perf_counter()
        try:
            response = await service.answer(protocol, request)
        except Exception as error:
            response = await refuse(request, error)
        service.metrics.count_request(protocol, response.status_code, time.perf_counter() - start)
        return response

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, StateError) or not isinstance(error, RequestError):
            error = service.fail(error)
        if error.status in (403, 429, 503):
            await asyncio.sleep(_REFUSAL_SECONDS)
        return json_reply({"error": str(error)}, error.status, error.headers)

    async def no_route(request: Request, error: Any) -> Response:
        shown = name if access.is_open else "NAME"
        routes = f"/predictions/{shown}, /v2/models/{shown}/infer or /v1/models/{shown}:predict"
        messages = {
            404: f"No such model, version or route. Expected {routes}. The only version is {VERSION}.",
            405: "Expected POST for inference, PUT or DELETE to change a client, else GET.",
        }
        return json_reply({"error": messages[error.status_code]}, error.status_code, error.headers)

    async def health(document: Callable[[bool], object], request: Request) -> Response:
        ready = await service.is_ready()
        return json_reply(document(ready), 200 if ready else 503)

    async def metrics(request: Request) -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        service.close()

    app = _App(
        openapi_url=None,
        lifespan=lifespan,
        exception_handlers={404: no_route, 405: no_route, RequestError: refuse},
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.made_token, app.state.monitor = access.made_token, service.manifest.monitor
    for_clients, for_owner = partial(_guarded, access.caller), partial(_guarded, access.check_owner)
    model_ready = for_clients(partial(health, lambda ready: {"name": name, "ready": ready}))
    # Plain routes: FastAPI's own would validate each pixel as a Python object.
    app.inference = {}
    for number in ("", f"/{VERSION}", f"/{VERSION}.0"):  # TorchServe's first version is 1.0
        model = f"{name}/versions{number}" if number else name
        app.inference[f"/predictions/{name}{number}"] = partial(infer, "files")
        app.inference[f"/v2/models/{model}/infer"] = partial(infer, "v2")
        app.inference[f"/v1/models/{model}:predict"] = partial(infer, "v1")
        app.add_route(f"/v2/models/{model}", for_clients(partial(_fixed, service.replies.metadata)))
        app.add_route(f"/v2/models/{model}/ready", model_ready)
        app.add_route(f"/v1/models/{model}", model_ready)
    for path, handler in app.inference.items():
        app.add_route(path, handler, ["POST", "PUT"] if path.startswith("/predictions") else ["POST"])
    about = {"name": "cloneward", "version": version("cloneward"), "extensions": ["binary_tensor_data"]}
    app.add_route("/v2", for_clients(partial(_fixed, about)))
    app.add_route("/v1/models", for_clients(partial(_fixed, {"models": [name]})))
    app.add_route("/metrics", for_owner(metrics))
    app.add_route("/clients", for_owner(owner.clients))
    app.add_route("/alarms", for_owner(owner.alarms), ["GET", "DELETE"])
    app.add_route("/blocks", for_owner(owner.blocks), ["PUT", "DELETE"])
    app.add_route("/evidence", for_owner(owner.erase), ["DELETE"])
    app.add_route("/dashboard", owner.dashboard, ["GET", "POST"])
    # An orchestrator's probes carry no token.
    app.add_route("/v2/health/live", partial(_fixed, {"live": True}))
    app.add_route("/v2/health/ready", partial(health, lambda ready: {"ready": ready}))
    app.add_route("/ping", partial(health, lambda ready: {"status": "Healthy" if ready else "Unhealthy"}))
    return app


def _guarded(check: Callable[[Headers], object], handler: _Handler) -> _Handler:
    async def handle(request: Request) -> Response:
        check(request.headers)
        return await handler(request)

    return handle


async def _fixed(document: object, request: Request) -> Response:
    return json_reply(document)
