"""From a connection to images, within limits of time and memory, and off the event loop."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

import loky
from fastapi import Request
from starlette.datastructures import Headers

from cloneward.options.serving import ServeOptions
from cloneward.serving.requests import Parsed, Protocol, Reader, check_body_size
from cloneward_runtime.decode import Upload, decode_photo
from cloneward_runtime.errors import RequestError
from cloneward_runtime.exported import Manifest
from cloneward_runtime.outputs import Pixels
from cloneward_runtime.resize import join_pixels

BODY_SECONDS, SILENT_SECONDS = 60, 10
_QUICK_BYTES = 2**16
"""A smaller body is parsed sooner than a thread could be handed it."""
_FEW_VALUES = 2**21
"""A request whose files decode to no more than this need not wait for room."""

T = TypeVar("T")


class Intake:
    """The steps that read a request's body, parse it, and decode any image files in it."""

    def __init__(self, manifest: Manifest, options: ServeOptions, outputs: Collection[str]) -> None:
        self._decode = partial(
            decode_photo, resizing=manifest.resizing, max_megapixels=options.max_megapixels
        )
        self._reader = Reader(manifest.shape, outputs, options.max_batch, int(options.max_body_mb * 2**20))
        self.places = Shares(options.max_queue, f"The queue of {options.max_queue} requests is full.")
        self._bytes = Shares(options.max_queue * self._reader.max_body, "Too many bodies are on their way.")
        self._threads = min(max(loky.cpu_count(), 2), 8)
        self._pool = ThreadPoolExecutor(self._threads, "intake")
        self._turns: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()
        self._decoding: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()
        self._decoded_batches = asyncio.Semaphore(self._threads)

    async def parse(self, protocol: Protocol, body: bytes, headers: Headers, caller: Hashable) -> Parsed:
        if len(body) < _QUICK_BYTES and "content-encoding" not in headers:
            return self._reader.parse(protocol, body, headers)
        return await self._in_thread(caller, partial(self._reader.parse, protocol, body, headers))

    async def read(self, request: Request, caller: Hashable) -> bytes:
        check_body_size(int(request.headers.get("content-length", 0)), self._reader.max_body)
        body, now = bytearray(), asyncio.get_running_loop().time
        end = now() + BODY_SECONDS
        try:
            async with asyncio.timeout(SILENT_SECONDS) as patience:
                while (message := await request.receive())["type"] == "http.request":
                    chunk = message.get("body", b"")
                    check_body_size(len(body) + len(chunk), self._reader.max_body)
                    self._bytes.take(caller, len(chunk))
                    body += chunk
                    if not message.get("more_body"):
                        return bytes(body)
                    patience.reschedule(min(now() + SILENT_SECONDS, end))
        except TimeoutError:
            pass
        finally:
            self._bytes.give_back(caller, len(body))
        late = f"Expected the whole body within {BODY_SECONDS} seconds, with no pause of {SILENT_SECONDS}."
        raise RequestError(late, 408, {"Connection": "close"})

    @asynccontextmanager
    async def decoded(self, sent: list[bytes], caller: Hashable) -> AsyncIterator[Pixels]:
        """Files can be far smaller than their pixels, so large batches wait as files, all but a few."""
        async with AsyncExitStack() as room:
            if len(sent) > max(1, _FEW_VALUES // self._reader.shape.size):
                await room.enter_async_context(self._decoding.setdefault(caller, asyncio.Lock()))
                await room.enter_async_context(self._decoded_batches)
            files = [
                Upload(each, f"File {number}" if len(sent) > 1 else "The file")
                for number, each in enumerate(sent, 1)
            ]
            yield join_pixels([await self._in_thread(caller, partial(self._decode, file)) for file in files])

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
