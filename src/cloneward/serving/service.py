"""What the server does with a request: admit it, read it, answer it, count it."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

import numpy as np
from fastapi import Request, Response
from numpy.typing import NDArray
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect

from cloneward.defenses.hardened import Hardened
from cloneward.options.serving import ServeOptions
from cloneward.serving.inference import Inference
from cloneward.serving.metrics import Metrics
from cloneward.serving.replies import VERSION, Outputs, json_reply, v1_reply, v2_reply, wanted_outputs
from cloneward.serving.requests import (
    INPUT_NAME,
    JSON_LENGTH_HEADER,
    Reader,
    RequestError,
    decompress,
    too_large,
)
from cloneward.targets.base import Target

BODY_SECONDS = 60


class Service:
    def __init__(self, target: Target, options: ServeOptions) -> None:
        self._options = options
        self._max_body = int(options.max_body_mb * 2**20)
        self._reader = Reader(target.shape, options.max_batch)
        self._in_flight = 0
        self.inference = Inference(target, options.max_batch)
        self.metrics = Metrics(lambda: self._in_flight)
        self._outputs = [{"name": "probabilities", "datatype": "FP32", "shape": [-1, target.classes]}]
        # Only a guard that abstains may show its verdict: to a cloner it marks the answers to drop.
        if isinstance(target, Hardened) and target.guard.abstains:
            self._outputs.append({"name": "abstained", "datatype": "BOOL", "shape": [-1]})
        self._output_names = [str(output["name"]) for output in self._outputs]

    async def live(self, request: Request) -> Response:
        return json_reply({"live": True})

    async def ready(self, request: Request) -> Response:
        return json_reply({"ready": True})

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
                "inputs": [{"name": INPUT_NAME, "datatype": "FP32", "shape": [-1, *self._reader.shape]}],
                "outputs": self._outputs,
                "parameters": {"max_batch": self._options.max_batch, "max_body_bytes": self._max_body},
            }
        )

    async def prometheus(self, request: Request) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def infer(self, request: Request) -> Response:
        with self._place_in_queue():
            document, images = self._reader.v2(
                await self._read(request), request.headers.get(JSON_LENGTH_HEADER)
            )
            wanted = wanted_outputs(document, self._output_names)
            return v2_reply(self._options.name, document, wanted, await self._answer(images))

    async def predict(self, request: Request) -> Response:
        with self._place_in_queue():
            in_columns, images = self._reader.v1(await self._read(request))
            return v1_reply(await self._answer(images), in_columns)

    @contextmanager
    def _place_in_queue(self) -> Iterator[None]:
        """Held from before a body is read, so the queue bounds memory as well as waiting time."""
        if self._in_flight >= self._options.max_queue:
            message = f"The queue of {self._options.max_queue} requests is full. Try again shortly."
            raise RequestError(message, 503, {"Retry-After": "1"})
        self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1

    async def _read(self, request: Request) -> bytes:
        if int(request.headers.get("content-length", 0)) > self._max_body:
            raise too_large(self._max_body)
        chunks, size = [], 0
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    if (size := size + len(chunk)) > self._max_body:
                        raise too_large(self._max_body)
                    chunks.append(chunk)
        except (TimeoutError, ClientDisconnect):
            raise RequestError(f"Expected the whole body within {BODY_SECONDS} seconds.", 408) from None
        encoding = request.headers.get("content-encoding", "identity").lower()
        return decompress(b"".join(chunks), encoding, self._max_body)

    async def _answer(self, images: NDArray[np.float32]) -> Outputs:
        try:
            probabilities, flagged = await self.inference.answer(images)
        except Exception:
            logging.getLogger(__name__).exception("The model failed")
            raise RequestError("The model failed on this request. The server's log says why.", 500) from None
        self.metrics.count_images(flagged)
        return dict(zip(self._output_names, (probabilities, flagged), strict=False))
