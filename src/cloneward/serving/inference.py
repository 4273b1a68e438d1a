"""Runs the model on a thread of its own, so that the event loop stays free."""

import asyncio
import threading
from itertools import groupby, islice
from queue import SimpleQueue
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
        # An executor's futures and locks would cost more than a small model does.
        self._waiting: SimpleQueue[_Job | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="inference", daemon=True)

    async def answer(self, images: NDArray[np.float32]) -> Answered:
        if self._thread.ident is None:
            self._thread.start()
        job = _Job(images, asyncio.get_running_loop().create_future())
        self._waiting.put(job)
        return await job.answered

    def close(self) -> None:
        if self._thread.is_alive():
            self._waiting.put(None)
            self._thread.join()

    def _work(self) -> None:
        while True:
            arrived = [self._waiting.get(), *(self._waiting.get() for _ in range(self._waiting.qsize()))]
            jobs = [job for job in arrived if job is not None]
            for single, alike in groupby(jobs, lambda job: len(job.images) == 1):
                while together := list(islice(alike, self._max_batch if single else 1)):
                    self._run(together)
            if len(jobs) < len(arrived):
                return

    def _run(self, jobs: list[_Job]) -> None:
        if not (jobs := [job for job in jobs if not job.answered.cancelled()]):
            return
        outcome: Answered | Exception
        try:
            outcome = self._compute(np.concatenate([job.images for job in jobs]))
        except Exception as error:
            outcome = error
        if isinstance(outcome, Exception) and len(jobs) > 1:  # one caller's image must not fail the others
            for job in jobs:
                self._run([job])
        else:
            jobs[0].answered.get_loop().call_soon_threadsafe(_deliver, jobs, outcome)

    def _compute(self, images: NDArray[np.float32]) -> Answered:
        answers = self._target.answer(torch.from_numpy(images))
        flagged = np.zeros(len(images), bool) if answers.flagged is None else answers.flagged.numpy()
        return Answered(np.ascontiguousarray(answers.probabilities.numpy()), np.ascontiguousarray(flagged))


def _deliver(jobs: list[_Job], outcome: Answered | Exception) -> None:
    for row, job in enumerate(jobs):
        if job.answered.cancelled():
            continue
        if isinstance(outcome, Exception):
            job.answered.set_exception(outcome)
        else:
            rows = slice(row, row + len(job.images))
            job.answered.set_result(Answered(outcome.probabilities[rows], outcome.flagged[rows]))
