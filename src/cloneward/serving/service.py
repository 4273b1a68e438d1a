"""What the server does with a request: admit it, read it, answer it, count it."""

import asyncio
import logging
import sqlite3
from collections.abc import Callable, Sequence
from importlib.metadata import version

import numpy as np
import orjson
from fastapi import Request, Response
from numpy.typing import NDArray
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from torch import Tensor

from cloneward.data.images import batch_size_for
from cloneward.defenses.hardened import Hardened
from cloneward.devices import choose_device
from cloneward.errors import InputError
from cloneward.options.serving import ServeOptions
from cloneward.serving.accounts import UNNAMED, Accounts
from cloneward.serving.clients import Client
from cloneward.serving.errors import RequestError
from cloneward.serving.inference import Inference
from cloneward.serving.intake import Intake
from cloneward.serving.metrics import Metrics
from cloneward.serving.replies import (
    LABEL,
    VERSION,
    Outputs,
    distinct_names,
    json_reply,
    named_reply,
    v1_reply,
    v2_reply,
    wanted_outputs,
)
from cloneward.serving.requests import INPUT_NAME, JSON_LENGTH_HEADER, Sent
from cloneward.targets.base import Answers, Target

Parsed = tuple[Callable[[Outputs], Response], Sent]
"""What makes the reply in the request's protocol, and its images."""


class Service:
    def __init__(self, target: Target, options: ServeOptions) -> None:
        if options.mark_clients and not (isinstance(target, Hardened) and target.watermark):
            raise InputError(f"--mark-clients needs a watermark. Harden {target.name} with --watermark.")
        self._target, self._options = target, options
        self._intake = Intake(target, options)
        self.metrics = Metrics(lambda: self._intake.places.total)
        self._accounts = Accounts(target, options, self.metrics.alarms.inc)
        device = choose_device(options.device)
        turn = min(batch_size_for(target.shape, device), options.max_batch)
        # A GPU answers a batch in about the time of one image. A CPU does so only for small images.
        self._inference = Inference(self._compute, turn, max(turn // 32, 1) if device.type == "cpu" else turn)
        self._class_names = distinct_names(target.class_names, target.classes)
        self._outputs = [{"name": "probabilities", "datatype": "FP32", "shape": [-1, target.classes]}]
        # Only a guard that abstains may show its verdict: to a cloner it marks the answers to drop.
        if isinstance(target, Hardened) and target.guard.abstains:
            self._outputs.append({"name": "abstained", "datatype": "BOOL", "shape": [-1]})
        self._output_names = [str(output["name"]) for output in self._outputs]

    def close(self) -> None:
        self._inference.close()
        self._intake.close()
        self._accounts.close()

    async def live(self, request: Request) -> Response:
        return json_reply({"live": True})

    async def ready(self, request: Request) -> Response:
        return json_reply({"ready": True})

    async def ping(self, request: Request) -> Response:
        return json_reply({"status": "Healthy"})

    async def server_metadata(self, request: Request) -> Response:
        return json_reply(
            {"name": "cloneward", "version": version("cloneward"), "extensions": ["binary_tensor_data"]}
        )

    async def model_names(self, request: Request) -> Response:
        return json_reply({"models": [self._options.name]})

    async def model_ready(self, request: Request) -> Response:
        return json_reply({"name": self._options.name, "ready": True})

    async def model_metadata(self, request: Request) -> Response:
        return json_reply(
            {
                "name": self._options.name,
                "versions": [VERSION],
                "platform": "cloneward",
                "inputs": [{"name": INPUT_NAME, "datatype": "FP32", "shape": [-1, *self._target.shape]}],
                "outputs": self._outputs,
                "parameters": {"max_batch": self._options.max_batch, "max_body_bytes": self._intake.max_body},
                "class_names": self._class_names,
            }
        )

    async def prometheus(self, request: Request) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def clients(self, listed: Sequence[str]) -> Response:
        rows = await asyncio.to_thread(lambda: b",".join(map(orjson.dumps, self._accounts.summaries(listed))))
        return Response(b"[" + rows + b"]", media_type="application/json")

    async def clear_alarm(self, request: Request) -> Response:
        name = request.query_params.get("client")
        if name is None or not await asyncio.to_thread(self._accounts.clear_alarm, name):
            raise RequestError("Expected ?client=NAME, for a client that has an alarm.", 404)
        return json_reply({"name": name, "alarm": False})

    async def infer(self, request: Request, client: Client | None) -> Response:
        def parse(body: bytes) -> Parsed:
            document, sent = self._intake.reader.v2(body, request.headers.get(JSON_LENGTH_HEADER))
            wanted = wanted_outputs(document, self._output_names + [LABEL] * isinstance(sent, list))
            return lambda outputs: v2_reply(self._options.name, document, wanted, outputs), sent

        return await self._handle(request, client, parse)

    async def predict(self, request: Request, client: Client | None) -> Response:
        def parse(body: bytes) -> Parsed:
            in_columns, sent = self._intake.reader.v1(body)
            return lambda outputs: v1_reply(outputs, in_columns), sent

        return await self._handle(request, client, parse)

    async def predictions(self, request: Request, client: Client | None) -> Response:
        def parse(body: bytes) -> Parsed:
            files = self._intake.reader.files(body, request.headers.get("content-type", ""))
            return lambda outputs: named_reply(outputs["probabilities"], self._class_names), files

        return await self._handle(request, client, parse)

    async def _handle(
        self, request: Request, client: Client | None, parse: Callable[[bytes], Parsed]
    ) -> Response:
        name = client.name if client else UNNAMED
        # Callers with no name take turns by their address.
        caller = name or (request.client and request.client.host,)

        async def account(action: Callable[..., None], *images: int) -> None:
            """In a thread, since another server may hold the state's lock."""
            if client and self._accounts.is_limited(client):
                await asyncio.to_thread(action, client, *images)

        await account(self._accounts.charge, 0)
        async with self._intake.admitted(request, caller, parse) as (reply, sent):
            await account(self._accounts.charge, len(sent))
            try:
                images = await self._intake.pixels(sent, caller)
                probabilities, flagged = await self._inference.answer(caller, name, images)
                self.metrics.count_images(flagged)
                if self._options.on_alarm == "block":
                    await account(self._accounts.check_not_blocked)
            except Exception as error:
                await account(self._accounts.refund, len(sent))
                if isinstance(error, RequestError | sqlite3.Error):
                    raise
                logging.getLogger(__name__).exception("The model failed")
                raise RequestError(
                    "The model failed on this request. The server's log says why.", 500
                ) from None
            outputs = dict(zip(self._output_names, (probabilities, flagged), strict=False))
            if isinstance(sent, list):
                outputs[LABEL] = np.array([self._label(row) for row in probabilities], object)
            return reply(outputs)

    def _label(self, row: NDArray[np.float32]) -> str:
        """Empty for an abstention."""
        return self._class_names[row.argmax()] if row.max() > row.min() else ""

    def _compute(self, images: Tensor, clients: Sequence[str]) -> Answers:
        if self._options.mark_clients and isinstance(self._target, Hardened):
            answers = self._target.answer_clients(images, clients)
        else:
            answers = self._target.answer(images)
        self._accounts.observe(clients, images, answers)
        return answers
