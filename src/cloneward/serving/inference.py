"""Running the model and the engine beside the event loop, with callers taking turns."""

import asyncio
import time
import timeit
from collections import OrderedDict, deque
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, takewhile

import numpy as np

from cloneward.data.images import batch_size_for
from cloneward.defenses.hardened import Hardened
from cloneward.errors import InputError
from cloneward.options.serving import ServeOptions
from cloneward.targets.base import Target
from cloneward_runtime.engine import Answered, Engine, Ticket
from cloneward_runtime.exported import Graph
from cloneward_runtime.outputs import Model, Outputs, Pixels
from cloneward_runtime.resize import join_pixels

_BUSY_SECONDS = 2  # for so long after two callers have met, the model is taken to be shared
_QUICK_SECONDS = 1e-3  # a quicker graph gets single images on the event loop, as a thread would cost as much


@dataclass(eq=False)
class _Job:
    caller: Hashable
    ticket: Ticket
    images: Pixels
    """Bytes from image files stay bytes while they wait."""
    ended: asyncio.Future[Answered | Exception]
    parts: list[Outputs] = field(default_factory=list)
    done: int = 0
    outcome: Answered | Exception | None = None


class Inference:
    """The model's queue, which answers each caller's requests in order and the callers in turn.

    Single images that wait side by side go through the model as one batch; none waits for company.
    Larger requests run alone, since a float's last bit can depend on the batch and audits must repeat.
    While the model is shared, a turn is short, and takes one request of a caller at most.
    """

    def __init__(self, target: Target, options: ServeOptions, engine: Engine, graph: Graph | None) -> None:
        if options.mark_clients and not (isinstance(target, Hardened) and target.watermark):
            raise InputError(f"--mark-clients needs a watermark. Harden {target.name} with --watermark.")
        self._model: Model = graph or target.outputs
        self._marks_clients, self._engine = options.mark_clients, engine
        self._trial = partial(self._model, np.zeros((1, *target.shape), np.float32), ())
        # Another server may hold a kept state's lock, and the event loop must not wait for that.
        timed = partial(timeit.repeat, self._trial, number=1, repeat=3)
        self._runs_inline = graph and not engine.state.is_kept and min(timed()) < _QUICK_SECONDS
        self.long_turn = min(batch_size_for(target.shape, target.device), options.max_batch)
        # A GPU answers a batch in about the time of one image. A CPU does so only for small images.
        self.short_turn = max(self.long_turn // 32, 1) if target.device.type == "cpu" else self.long_turn
        self._waiting: OrderedDict[Hashable, deque[_Job]] = OrderedDict()
        self._last_caller: Hashable = None
        self._shared_until, self._thread, self._is_closed = 0.0, ThreadPoolExecutor(1, "inference"), False

    async def answer(self, caller: Hashable, ticket: Ticket, images: Pixels) -> Answered:
        if self._last_caller not in (None, caller):
            self._shared_until = time.monotonic() + _BUSY_SECONDS
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._start_turn, loop)
        self._last_caller, job = caller, _Job(caller, ticket, images, loop.create_future())
        self._waiting.setdefault(caller, deque()).append(job)
        if isinstance(outcome := await job.ended, Exception):
            raise outcome
        return outcome

    async def check(self) -> None:
        """Raise whatever the model raises for a black image."""
        await asyncio.wrap_future(self._thread.submit(self._trial))

    def close(self) -> None:
        self._is_closed = True
        self._thread.shutdown()

    def _start_turn(self, loop: asyncio.AbstractEventLoop) -> None:
        is_shared = len(self._waiting) > 1 or time.monotonic() < self._shared_until
        first = next(iter(self._waiting.values()))
        size = self.short_turn if is_shared else self.long_turn
        in_line = (jobs[0] for jobs in self._waiting.values()) if is_shared else first
        # In a crowd everyone waits a round anyway, and batches make the round shorter.
        most = max(size, min(len(self._waiting) // 2, self.long_turn))
        singles = list(islice(takewhile(lambda job: len(job.images) == 1, in_line), most))
        jobs = singles or [first[0]]
        if self._runs_inline and singles:
            self._run(jobs, size)
            self._end_turn(loop, jobs)
        else:
            turn = self._thread.submit(self._run, jobs, size)
            turn.add_done_callback(lambda _: loop.call_soon_threadsafe(self._end_turn, loop, jobs))

    def _end_turn(self, loop: asyncio.AbstractEventLoop, jobs: list[_Job]) -> None:
        for job in jobs:
            self._waiting.move_to_end(job.caller)
            if job.outcome is not None:
                self._waiting[job.caller].remove(job)
                if not job.ended.cancelled():
                    job.ended.set_result(job.outcome)
            if not self._waiting[job.caller]:
                del self._waiting[job.caller]
        if self._waiting and not self._is_closed:
            loop.call_soon(self._start_turn, loop)

    def _run(self, jobs: list[_Job], size: int) -> None:
        """The model gets up to `size` images of each job, and one transaction settles those that are done."""
        self._compute(jobs, size)
        if not (finished := [job for job in jobs if job.done == len(job.images)]):
            return
        try:
            requests = [(job.ticket, job.images, Outputs.joined(job.parts)) for job in finished]
            outcomes: Sequence[Answered | Exception] = self._engine.settle(requests)
        except Exception as error:
            outcomes = [error] * len(finished)
        for job, outcome in zip(finished, outcomes, strict=True):
            job.outcome = outcome

    def _compute(self, jobs: list[_Job], size: int) -> None:
        slices = [job.images[job.done : job.done + size] for job in jobs]
        senders = (job.ticket.name for job, part in zip(jobs, slices, strict=True) for _ in part)
        try:
            outputs = self._model(join_pixels(slices), list(senders) if self._marks_clients else ())
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].outcome = error
            else:  # one caller's image must not fail the others
                for job in jobs:
                    self._compute([job], size)
            return
        for row, (job, part) in enumerate(zip(jobs, slices, strict=True)):
            job.parts.append(outputs if len(jobs) == 1 else outputs.rows(slice(row, row + 1)))
            job.done += len(part)
