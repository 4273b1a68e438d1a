"""The web application: its routes, and the steps of a request within limits of time and memory."""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import fields
from functools import partial
from importlib.metadata import version
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import loky
import prometheus_client as prometheus
from fastapi import FastAPI, Request, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from cloneward.errors import InputError
from cloneward.exporting.export import manifest_of
from cloneward.options.serving import ServeOptions
from cloneward.serving.access import Access
from cloneward.serving.clients import Client
from cloneward.serving.inference import Inference
from cloneward.serving.owner import Owner
from cloneward.serving.protocols import VERSION, Protocol, Protocols, Take, json_reply, read_body
from cloneward.targets.base import Target
from cloneward_runtime.database import StateError
from cloneward_runtime.decode import decode_photo
from cloneward_runtime.engine import NEEDS_STATE, Answered, Engine, Rules, Ticket
from cloneward_runtime.errors import RequestError
from cloneward_runtime.exported import Graph
from cloneward_runtime.resize import join_pixels
from cloneward_runtime.state import UNNAMED

BODY_SECONDS, _RECHECK_SECONDS = 60, 1
_REFUSAL_SECONDS = 0.1  # a caller who ignores Retry-After could otherwise keep the server busy with refusing
_QUICK_BYTES = 2**16  # a smaller body is parsed sooner than a thread could be handed it
_FEW_VALUES = 2**21  # a request whose files decode to no more than this need not wait for room
_RECENT_IMAGES = 1000
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)

T = TypeVar("T")


class Service(FastAPI):
    """The web application that serves one model, and the order in which a request passes its parts."""

    def __init__(self, target: Target, options: ServeOptions, graph: Graph | None = None) -> None:
        """Any `graph` answers in the target's place."""
        super().__init__(
            openapi_url=None,
            lifespan=Service._closing,
            exception_handlers={404: self._no_route, 405: self._no_route, RequestError: self._refuse},
            telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        )
        self._manifest, self._options = graph.manifest if graph else manifest_of(target), options
        self.access, self.protocols = Access(options), Protocols(self._manifest, options)
        if options.state_place is None and any(client.quota for client in self.access.listed()):
            raise InputError(NEEDS_STATE)
        self._places = Shares(queue := options.max_queue, f"The queue of {queue} requests is full.")
        self._bytes = Shares(queue * self.protocols.max_body, "Too many bodies are on their way.")
        self.metrics = _Metrics(self._places)
        flags = options.model_dump(include={field.name for field in fields(Rules)})
        rules = Rules(**flags, alarm_callback=lambda alarm: self.metrics.alarms.inc())
        self.engine = Engine(self._manifest, options.state_place, rules)
        self._inference = Inference(target, options, self.engine, graph)
        self._threads = min(max(loky.cpu_count(), 2), 8)
        self._pool = ThreadPoolExecutor(self._threads, "intake")
        self._turns: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()
        self._decoding: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()
        self._decoded_batches = asyncio.Semaphore(self._threads)
        self._has_failed, self._checking, self._next_check = False, asyncio.Lock(), 0.0
        self._predicting: dict[str, Callable[[Request], Awaitable[Response]]] = {}
        self._add_routes(options.name, Owner(self.access, self.engine, options))

    def _add_routes(self, name: str, owner: Owner) -> None:
        """Plain routes: FastAPI's own would validate each pixel as a Python object."""
        for number in ("", f"/{VERSION}", f"/{VERSION}.0"):  # TorchServe's first version is 1.0
            model = f"{name}/versions{number}" if number else name
            self._predicting[f"/predictions/{name}{number}"] = partial(self._predict, "files")
            self._predicting[f"/v2/models/{model}/infer"] = partial(self._predict, "v2")
            self._predicting[f"/v1/models/{model}:predict"] = partial(self._predict, "v1")
            self.add_route(f"/v2/models/{model}", partial(self._describe, self.protocols.metadata))
            self.add_route(f"/v2/models/{model}/ready", self._model_health)
            self.add_route(f"/v1/models/{model}", self._model_health)
        for path, handler in self._predicting.items():
            self.add_route(path, handler, ["POST", "PUT"] if path.startswith("/predictions") else ["POST"])
        about = {"name": "cloneward", "version": version("cloneward"), "extensions": ["binary_tensor_data"]}
        self.add_route("/v2", partial(self._describe, about))
        self.add_route("/v1/models", partial(self._describe, {"models": [name]}))
        self.add_route("/metrics", owner.only(self.metrics.page))
        self.add_route("/clients", owner.only(owner.clients))
        self.add_route("/alarms", owner.only(owner.alarms), ["GET", "DELETE"])
        self.add_route("/blocks", owner.only(owner.blocks), ["PUT", "DELETE"])
        self.add_route("/evidence", owner.only(owner.erase), ["DELETE"])
        self.add_route("/dashboard", owner.dashboard, ["GET", "POST"])
        # An orchestrator's probes carry no token.
        self.router.routes.append(Route("/v2/health/live", json_reply({"live": True}), methods=["GET"]))
        self.add_route("/v2/health/ready", partial(self._health, {"ready": True}, {"ready": False}))
        self.add_route("/ping", partial(self._health, {"status": "Healthy"}, {"status": "Unhealthy"}))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Images go straight to their handler. Middleware and the router take as long as a small model."""
        handler = self._predicting.get(scope["path"]) if scope.get("method") == "POST" else None
        application = await handler(Request(scope, receive)) if handler else super().__call__
        await application(scope, receive, send)

    async def _predict(self, protocol: Protocol, request: Request) -> Response:
        start = time.perf_counter()
        try:
            response = await self._answer(protocol, request)
            self.metrics.seconds.observe(time.perf_counter() - start)
        except Exception as error:
            response = await self._refuse(request, error)
        self.metrics.requests.labels(protocol, response.status_code).inc()
        return response

    async def _answer(self, protocol: Protocol, request: Request) -> Response:
        """Take a request from its headers to its reply. Any step may refuse it with a `RequestError`."""
        client = self.access.caller(request.headers)
        if client is None and (header := self._options.client_header):  # it would escape every limit
            raise RequestError(f"Expected the header {header}, with the client's name.")
        # Callers with no name take turns by their address.
        caller = client.name if client else (request.client and request.client.host,)
        await self._admit(client, 0)  # before its body is read
        with self._bytes.held_by(caller) as take:
            body = await read_body(request, self.protocols.max_body, BODY_SECONDS, take)
        with self._places.held_by(caller) as take:
            take(1)  # only now, so that a stalled upload holds no place
            parse = partial(self.protocols.parse, protocol, body, request.headers)
            is_quick = len(body) < _QUICK_BYTES and "content-encoding" not in request.headers
            sent, reply = parse() if is_quick else await self._in_thread(caller, parse)
            ticket = await self._admit(client, len(sent))
            if isinstance(sent, list):
                answered = await self._answer_files(caller, ticket, sent)
            else:
                answered = await self._inference.answer(caller, ticket, sent)
        self.metrics.count_images(answered.rejected.tolist())
        return reply(answered)

    async def _admit(self, client: Client | None, images: int) -> Ticket:
        name, rate, quota = (client.name, client.rate_limit, client.quota) if client else (UNNAMED, 0, 0)
        admit = partial(self.engine.admit, name, images, rate, quota)
        return admit() if self.engine.admits_at_once(name, rate) else await asyncio.to_thread(admit)

    async def _answer_files(self, caller: Hashable, ticket: Ticket, files: list[bytes]) -> Answered:
        """Files can be far smaller than their pixels, so large batches wait as files, all but a few."""

        def decode(number: int) -> Any:
            name = f"File {number + 1}" if len(files) > 1 else "The file"
            return decode_photo(files[number], self._manifest.resizing, self._options.max_megapixels, name)

        async with AsyncExitStack() as room:
            if len(files) > max(1, _FEW_VALUES // self._manifest.shape.size):
                await room.enter_async_context(self._decoding.setdefault(caller, asyncio.Lock()))
                await room.enter_async_context(self._decoded_batches)
            pixels = join_pixels([await self._in_thread(caller, decode, at) for at in range(len(files))])
            return await self._inference.answer(caller, ticket, pixels)

    async def _in_thread(self, caller: Hashable, work: Callable[..., T], *arguments: object) -> T:
        """One thread is always left for the other callers."""
        async with self._turns.setdefault(caller, asyncio.Semaphore(self._threads - 1)):
            return await asyncio.wrap_future(self._pool.submit(work, *arguments))

    async def _refuse(self, request: Request, error: Exception) -> Response:
        """After a fault of its own, which it logs, the server is not ready again until a check has passed."""
        if isinstance(error, StateError):
            error.log()
            self._has_failed = True
        if not isinstance(error, RequestError):
            logging.getLogger(__name__).error("The model failed", exc_info=error)
            error = RequestError("The model failed on this request. The server's log says why.", 500)
            self._has_failed = True
        if error.status in (403, 429, 503):
            await asyncio.sleep(_REFUSAL_SECONDS)
        return json_reply({"error": str(error)}, error.status, error.headers)

    async def _no_route(self, request: Request, error: Any) -> Response:
        shown = self._options.name if self.access.is_open else "NAME"
        routes = f"/predictions/{shown}, /v2/models/{shown}/infer or /v1/models/{shown}:predict"
        message = f"No such model, version or route. Expected {routes}. The only version is {VERSION}."
        if error.status_code == 405:
            message = "Expected POST for inference, PUT or DELETE to change a client, else GET."
        return json_reply({"error": message}, error.status_code, error.headers)

    async def _describe(self, document: object, request: Request) -> Response:
        self.access.caller(request.headers)
        return json_reply(document)

    async def _model_health(self, request: Request) -> Response:
        self.access.caller(request.headers)
        name = self._options.name
        return await self._health({"name": name, "ready": True}, {"name": name, "ready": False}, request)

    async def _health(self, well: object, unwell: object, request: Request) -> Response:
        """A load balancer sends nothing to a server that is not ready, so it must try itself out."""
        async with self._checking:
            if self._has_failed and time.monotonic() >= self._next_check:
                try:
                    await asyncio.to_thread(self.engine.state.check)
                    await self._inference.check()
                    self._has_failed = False
                except Exception:
                    self._next_check = time.monotonic() + _RECHECK_SECONDS
        is_ready = self.access.is_ready() and not self._has_failed
        return json_reply(well) if is_ready else json_reply(unwell, 503)

    @asynccontextmanager
    async def _closing(self) -> AsyncIterator[None]:
        yield
        self._inference.close()
        self._pool.shutdown(cancel_futures=True)
        self.engine.close()


class Shares:
    """A capacity that anyone may use while it lasts. Past it, a caller still gets an equal share."""

    def __init__(self, capacity: int, when_full: str) -> None:
        self._capacity, self._when_full, self._held, self.total = capacity, when_full, Counter[Hashable](), 0

    @contextmanager
    def held_by(self, caller: Hashable) -> Iterator[Take]:
        """Yield a function that takes an amount or refuses it. All is given back when the block ends."""
        taken = 0

        def take(amount: int) -> None:
            nonlocal taken
            held, total = self._held[caller], self.total + amount
            is_greedy = held and held + amount > self._capacity / len(self._held)
            if total > (self._capacity if is_greedy else 2 * self._capacity):
                raise RequestError(f"{self._when_full} Try again shortly.", 503, {"Retry-After": "1"})
            self._held[caller], self.total, taken = held + amount, total, taken + amount

        try:
            yield take
        finally:
            self._held[caller] -= taken
            self.total -= taken
            if not self._held[caller]:
                del self._held[caller]


class _Metrics:
    def __init__(self, places: Shares) -> None:
        self._registry, recent = prometheus.CollectorRegistry(), deque[bool](maxlen=_RECENT_IMAGES)
        prometheus.ProcessCollector(registry=self._registry)
        ours: dict[str, Any] = {"namespace": "cloneward", "registry": self._registry}
        self.requests = prometheus.Counter("requests", "Inference requests.", ["protocol", "status"], **ours)
        self.seconds = prometheus.Histogram("request_seconds", "Time to answer.", buckets=_SECONDS, **ours)
        self.alarms = prometheus.Counter("alarms", "Alarms that the monitor raised.", **ours)
        self._images, self._recent = prometheus.Counter("images", "Images answered.", **ours), recent
        self._rejected = prometheus.Counter("rejected_images", "Images the gate rejected.", **ours)
        share = prometheus.Gauge("rejected_share", f"Of the last {_RECENT_IMAGES} images.", **ours)
        share.set_function(lambda: sum(recent) / max(1, len(recent)))
        in_flight = prometheus.Gauge("requests_in_flight", "Requests in the server.", **ours)
        in_flight.set_function(lambda: places.total)

    def page(self, request: Request) -> Response:
        return Response(prometheus.generate_latest(self._registry), media_type=prometheus.CONTENT_TYPE_LATEST)

    def count_images(self, verdicts: list[bool]) -> None:
        self._images.inc(len(verdicts))
        self._rejected.inc(sum(verdicts))
        self._recent.extend(verdicts)
