"""From a connection to images, within limits of time and memory, and off the event loop."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import PurePosixPath
from typing import TypeVar
from weakref import WeakValueDictionary

import loky
import torch
from fastapi import Request
from starlette.requests import ClientDisconnect
from torch import Tensor

from cloneward.data.decode import decode_images
from cloneward.data.readers.filesystem import File
from cloneward.data.resize import join_pixels
from cloneward.errors import InputError
from cloneward.options.serving import ServeOptions
from cloneward.serving.requests import Parsed, Protocol, Reader, RequestError, Sent, check_body_size
from cloneward.targets.base import Target
from cloneward_runtime.decode import opened_image

BODY_SECONDS, SILENT_SECONDS = 60, 10
_QUICK_BYTES = 2**16
"""A smaller body is parsed sooner than a thread could be handed it."""
_FEW_VALUES = 2**21
"""A request whose files decode to no more than this need not wait for room."""

T = TypeVar("T")


class Intake:
    """The steps that read a request's body, parse it, and decode any image files in it."""

    def __init__(self, target: Target, options: ServeOptions, outputs: Collection[str]) -> None:
        self._target, self._max_megapixels = target, options.max_megapixels
        self._reader = Reader(target.shape, outputs, options.max_batch, int(options.max_body_mb * 2**20))
        self.places = Shares(options.max_queue, f"The queue of {options.max_queue} requests is full.")
        self._bytes = Shares(options.max_queue * self._reader.max_body, "Too many bodies are on their way.")
        self._threads = min(max(loky.cpu_count(), 2), 8)
        self._pool = ThreadPoolExecutor(self._threads, "intake")
        self._turns: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()
        self._decoding: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()
        self._decoded_batches = asyncio.Semaphore(self._threads)

    @asynccontextmanager
    async def parsed(self, protocol: Protocol, request: Request, caller: Hashable) -> AsyncIterator[Parsed]:
        """The parsed body, with a place in the queue. That is taken last, so a stalled upload holds none."""
        body = await self._read(request, caller)
        parse = partial(self._reader.parse, protocol, body, request.headers)
        is_quick = len(body) < _QUICK_BYTES and "content-encoding" not in request.headers
        self.places.take(caller, 1)
        try:
            yield parse() if is_quick else await self._in_thread(caller, parse)
        finally:
            self.places.give_back(caller, 1)

    async def _read(self, request: Request, caller: Hashable) -> bytes:
        check_body_size(int(request.headers.get("content-length", 0)), self._reader.max_body)
        body, now = bytearray(), asyncio.get_running_loop().time
        end = now() + BODY_SECONDS
        try:
            async with asyncio.timeout(SILENT_SECONDS) as patience:
                async for chunk in request.stream():
                    check_body_size(len(body) + len(chunk), self._reader.max_body)
                    self._bytes.take(caller, len(chunk))
                    body += chunk
                    patience.reschedule(min(now() + SILENT_SECONDS, end))
        except (TimeoutError, ClientDisconnect):
            message = (
                f"Expected the whole body within {BODY_SECONDS} seconds, with no pause of {SILENT_SECONDS}."
            )
            raise RequestError(message, 408, {"Connection": "close"}) from None
        finally:
            self._bytes.give_back(caller, len(body))
        return bytes(body)

    @asynccontextmanager
    async def pixels(self, sent: Sent, caller: Hashable) -> AsyncIterator[Tensor]:
        """Files can be far smaller than their pixels, so large batches wait as files, all but a few."""
        if not isinstance(sent, list):
            yield torch.from_numpy(sent)
            return
        async with AsyncExitStack() as room:
            if len(sent) > max(1, _FEW_VALUES // self._target.shape.size):
                await room.enter_async_context(self._decoding.setdefault(caller, asyncio.Lock()))
                await room.enter_async_context(self._decoded_batches)
            decoders = [
                partial(self._decode, f"File {number}" if len(sent) > 1 else "The file", content)
                for number, content in enumerate(sent, 1)
            ]
            yield join_pixels([await self._in_thread(caller, decode) for decode in decoders])

    def _decode(self, name: str, content: bytes) -> Tensor:
        file, limit = File.from_bytes(PurePosixPath("image"), name, content), self._max_megapixels
        try:
            with opened_image(file) as image:  # only its header is read
                width, height = image.size
            if width * height > limit * 1e6:
                raise RequestError(
                    f"Expected at most {limit:g} megapixels, not {width:,} by {height:,}.", 413
                )
            return decode_images([file], self._target.shape, self._target.resizing)
        except InputError as error:
            raise RequestError(str(error)) from None

    async def _in_thread(self, caller: Hashable, work: Callable[[], T]) -> T:
        """One thread is always left for the other callers."""
        async with self._turns.setdefault(caller, asyncio.Semaphore(self._threads - 1)):
            return await asyncio.wrap_future(self._pool.submit(work))

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


class Shares:
    """A capacity that anyone may use while it lasts. Past it, a caller still gets an equal share."""

    def __init__(self, capacity: int, when_full: str) -> None:
        self._capacity, self._when_full = capacity, when_full
        self._held: Counter[Hashable] = Counter()
        self.total = 0

    def take(self, caller: Hashable, amount: int) -> None:
        if self.total + amount > self._capacity:
            share = self._capacity / (len(self._held) + (caller not in self._held))
            is_greedy = caller in self._held and self._held[caller] + amount > share
            if is_greedy or self.total + amount > 2 * self._capacity:
                raise RequestError(f"{self._when_full} Try again shortly.", 503, {"Retry-After": "1"})
        self._held[caller] += amount
        self.total += amount

    def give_back(self, caller: Hashable, amount: int) -> None:
        self._held[caller] -= amount
        self.total -= amount
        if not self._held[caller]:
            del self._held[caller]
