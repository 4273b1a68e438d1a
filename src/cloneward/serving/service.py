"""What the server does with a request for answers, step by step, and how it knows that it is ready."""

import asyncio
import logging
import time
from collections import deque
from contextlib import nullcontext

from fastapi import Request, Response
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from cloneward.errors import InputError
from cloneward.exporting.runtime import manifest_of
from cloneward.options.serving import ServeOptions
from cloneward.serving.access import Access
from cloneward.serving.clients import Client
from cloneward.serving.inference import Inference
from cloneward.serving.intake import Intake
from cloneward.serving.replies import Replies
from cloneward.serving.requests import Protocol
from cloneward.targets.base import Target
from cloneward_runtime.accounts import UNNAMED, Limits, Ticket
from cloneward_runtime.database import StateError
from cloneward_runtime.engine import Engine
from cloneward_runtime.errors import RequestError
from cloneward_runtime.exported import Graph

_RECHECK_SECONDS = 1
_RECENT_IMAGES = 1000
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_log = logging.getLogger(__name__)


class Service:
    """The parts of one server, and the order in which a request passes through them."""

    def __init__(self, target: Target, options: ServeOptions, graph: Graph | None = None) -> None:
        """Any `graph` answers in the target's place."""
        self.manifest = graph.manifest if graph else manifest_of(target)
        self.access, self.metrics, self.replies = Access(options), _Metrics(), Replies(self.manifest, options)
        if options.state_place is None and any(client.quota for client in self.access.listed()):
            raise InputError("A restart would reset every quota. Give --state, a folder to keep them in.")
        engine = Engine(
            self.manifest,
            options.state_place,
            Limits(options.rate_limit, options.quota, options.quota_period, options.on_alarm),
            keeping=(options.evidence_mb, options.evidence_days) if options.keep_evidence else None,
            alarm_callback=lambda alarm: self.metrics.alarms.inc(),
            alarm_webhook=options.alarm_webhook,
        )
        self.accounts = engine.accounts
        self._intake = Intake(self.manifest, options, self.replies.outputs)
        self._inference = Inference(target, options, engine, graph)
        self.metrics.in_flight.set_function(lambda: self._intake.places.total)
        self._has_failed, self._checking, self._next_check = False, asyncio.Lock(), 0.0

    async def answer(self, protocol: Protocol, request: Request) -> Response:
        """Take a request from its headers to its reply. Any step may refuse it with a `RequestError`."""
        client = self.access.sender(request.headers)
        # Callers with no name take turns by their address.
        caller = client.name if client else (request.client and request.client.host,)
        await self._admit(client, 0)  # before its body is read
        body = await self._intake.read(request, caller)
        self._intake.places.take(caller, 1)  # only now, so that a stalled upload holds none
        try:
            parsed = await self._intake.parse(protocol, body, request.headers, caller)
            ticket = await self._admit(client, len(sent := parsed.images))
            async with (
                self._intake.decoded(sent, caller) if isinstance(sent, list) else nullcontext(sent) as images
            ):
                answered = await self._inference.answer(caller, ticket, images)
        finally:
            self._intake.places.give_back(caller, 1)
        self.metrics.count_images(answered.rejected.tolist())
        return self.replies.reply(protocol, parsed, answered)

    async def _admit(self, client: Client | None, images: int) -> Ticket:
        if client is None:
            return self.accounts.admit(UNNAMED, images)
        asked = client.name, images, client.rate_limit, client.quota
        if self.accounts.admits_at_once(client.name, client.rate_limit):
            return self.accounts.admit(*asked)
        return await asyncio.to_thread(self.accounts.admit, *asked)

    def fail(self, error: Exception) -> RequestError:
        """Log a fault of the server's own, which is not ready again until a check has passed."""
        self._has_failed = True
        if isinstance(error, StateError):
            error.log()
            return error
        _log.error("The model failed", exc_info=error)
        return RequestError("The model failed on this request. The server's log says why.", 500)

    async def is_ready(self) -> bool:
        """A load balancer sends nothing to a server that is not ready, so it must try itself out."""
        async with self._checking:
            if self._has_failed and time.monotonic() >= self._next_check:
                try:
                    await asyncio.to_thread(self.accounts.state.check)
                    await self._inference.check()
                    self._has_failed = False
                except Exception:
                    self._next_check = time.monotonic() + _RECHECK_SECONDS
            return self.access.is_ready() and not self._has_failed

    def close(self) -> None:
        self._inference.close()
        self._intake.close()
        self.accounts.close()


class _Metrics:
    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._recent: deque[bool] = deque(maxlen=_RECENT_IMAGES)
        self._requests = Counter(
            "cloneward_requests", "Inference requests.", ["protocol", "status"], registry=registry
        )
        self._seconds = Histogram(
            "cloneward_request_seconds", "Time to answer a request.", buckets=_SECONDS, registry=registry
        )
        self._images = Counter("cloneward_images", "Images answered.", registry=registry)
        self._rejected = Counter("cloneward_rejected_images", "Images the gate rejected.", registry=registry)
        self.alarms = Counter("cloneward_alarms", "Alarms that the monitor raised.", registry=registry)
        Gauge(
            "cloneward_rejected_share",
            f"Share of the last {_RECENT_IMAGES} images that the gate rejected.",
            registry=registry,
        ).set_function(lambda: sum(self._recent) / max(1, len(self._recent)))
        self.in_flight = Gauge("cloneward_requests_in_flight", "Requests in the server.", registry=registry)

    def count_request(self, protocol: str, status: int, seconds: float) -> None:
        self._requests.labels(protocol, status).inc()
        if status == 200:
            self._seconds.observe(seconds)

    def count_images(self, verdicts: list[bool]) -> None:
        self._images.inc(len(verdicts))
        self._rejected.inc(sum(verdicts))
        self._recent.extend(verdicts)
