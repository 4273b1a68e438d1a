"""The routes of the Open Inference Protocol (V2), of V1 `:predict`, and of the metrics."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from cloneward.options.serving import ServeOptions
from cloneward.serving.access import presents, required_token
from cloneward.serving.replies import VERSION, json_reply
from cloneward.serving.requests import RequestError
from cloneward.serving.service import Service
from cloneward.targets.base import Target

Handler = Callable[[Request], Awaitable[Response]]


def create_app(target: Target, options: ServeOptions) -> FastAPI:
    token = required_token(options)
    service = Service(target, options)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        service.inference.close()

    def guarded(handler: Handler) -> Handler:
        async def handle(request: Request) -> Response:
            try:
                if token and not presents(request.headers.get("authorization", ""), token):
                    message = "Expected the header 'Authorization: Bearer TOKEN' with the server's token."
                    raise RequestError(message, 401, {"WWW-Authenticate": "Bearer"})
                return await handler(request)
            except RequestError as error:
                return json_reply({"error": str(error)}, error.status, error.headers)

        return handle

    def counted(protocol: str, handler: Handler) -> Handler:
        async def handle(request: Request) -> Response:
            start = time.perf_counter()
            response = await handler(request)
            service.metrics.count_request(protocol, response.status_code, time.perf_counter() - start)
            return response

        return handle

    async def no_route(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        if error.status_code == 405:
            return json_reply({"error": "Expected POST for inference, else GET."}, 405, error.headers)
        name = options.name if token is None else "NAME"
        message = f"No such model or route. Expected /v2/models/{name}/infer or /v1/models/{name}:predict."
        return json_reply({"error": message}, error.status_code)

    app = FastAPI(
        openapi_url=None,
        lifespan=lifespan,
        exception_handlers={HTTPException: no_route},
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    # Plain routes: FastAPI's own would validate each pixel as a Python object.
    for model in (options.name, f"{options.name}/versions/{VERSION}"):
        app.add_route(f"/v2/models/{model}/infer", counted("v2", guarded(service.infer)), ["POST"])
        app.add_route(f"/v1/models/{model}:predict", counted("v1", guarded(service.predict)), ["POST"])
        app.add_route(f"/v2/models/{model}", guarded(service.model_metadata))
        app.add_route(f"/v2/models/{model}/ready", guarded(service.model_ready))
        app.add_route(f"/v1/models/{model}", guarded(service.model_ready))
    app.add_route("/v2", guarded(service.server_metadata))
    app.add_route("/v1/models", guarded(service.model_names))
    app.add_route("/metrics", guarded(service.prometheus))
    # An orchestrator's probes carry no token.
    app.add_route("/v2/health/live", service.live)
    app.add_route("/v2/health/ready", service.ready)
    return app
