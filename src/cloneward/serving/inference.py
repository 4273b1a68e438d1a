"""Runs the model on a thread of its own, so that the event loop stays free."""

import asyncio
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from cloneward.targets.base import Target


class Answered(NamedTuple):
    probabilities: NDArray[np.float32]
    flagged: NDArray[np.bool_]


class _Job(NamedTuple):
    images: NDArray[np.float32]
    answered: asyncio.Future[Answered]


class Inference:
    """Answers requests in order of arrival.

    Single images that wait side by side go through the model as one batch; none waits for company.
    Larger requests run alone, since a float's last bit can depend on the batch and audits must repeat.
    """

    def __init__(self, target: Target, max_batch: int) -> None:
        self._target, self._max_batch = target, max_batch
        self._thread = ThreadPoolExecutor(1, "inference")
        self._waiting: deque[_Job] = deque()
        self._worker: asyncio.Task[None] | None = None

    async def answer(self, images: NDArray[np.float32]) -> Answered:
        job = _Job(images, asyncio.get_running_loop().create_future())
        self._waiting.append(job)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await job.answered

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    async def _work(self) -> None:
        while self._waiting:
            jobs = [self._waiting.popleft()]
            while (
                self._waiting
                and len(jobs) < self._max_batch
                and len(jobs[0].images) == len(self._waiting[0].images) == 1
            ):
                jobs.append(self._waiting.popleft())
            await self._run(jobs)

    async def _run(self, jobs: list[_Job]) -> None:
        images = jobs[0].images if len(jobs) == 1 else np.concatenate([job.images for job in jobs])
        try:
            answered = await asyncio.get_running_loop().run_in_executor(self._thread, self._compute, images)
        except Exception as error:
            if len(jobs) > 1:  # one caller's image must not fail the others
                for job in jobs:
                    await self._run([job])
            elif not jobs[0].answered.cancelled():
                jobs[0].answered.set_exception(error)
            return
        for row, job in enumerate(jobs):
            rows = slice(row, row + len(job.images))
            if not job.answered.cancelled():
                job.answered.set_result(Answered(answered.probabilities[rows], answered.flagged[rows]))

    def _compute(self, images: NDArray[np.float32]) -> Answered:
        answers = self._target.answer(torch.from_numpy(images))
        flagged = np.zeros(len(images), bool) if answers.flagged is None else answers.flagged.numpy()
        return Answered(np.ascontiguousarray(answers.probabilities.numpy()), np.ascontiguousarray(flagged))
