"""Jobs on threads of this process, for work that is mostly forward passes of large networks.

Threads share one copy of each backbone and import nothing, where a worker process takes a gigabyte and
many seconds to start. They also share torch's global generator, so their jobs must not draw from it.
"""

from collections.abc import Generator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from queue import SimpleQueue
from threading import Event

import torch

from cloneward.devices import one_thread
from cloneward.execution.jobs import Finished, InProcess, Job, Reporter, call


class Threads:
    shares_files = True

    def __init__(self, count: int) -> None:
        self._count = count

    def run(self, jobs: Sequence[Job], report: Reporter) -> Generator[tuple[Job, Finished]]:
        if self._count == 1:
            yield from InProcess().run(jobs, report)
            return
        messages: SimpleQueue[tuple[Job, Finished | float]] = SimpleQueue()
        stopping = Event()

        def work(job: Job) -> None:
            def progress(done: float) -> None:
                if stopping.is_set():
                    raise CancelledError
                messages.put((job, done))

            messages.put((job, call(job.function, job.arguments, progress)))

        with one_thread(), torch.random.fork_rng(devices=[]), ThreadPoolExecutor(self._count) as pool:
            try:
                for job in jobs:
                    pool.submit(work, job)
                for _ in jobs:
                    while not isinstance((message := messages.get())[1], Finished):
                        report(message[0], message[1])
                    yield message[0], message[1]
            finally:
                stopping.set()
                pool.shutdown(cancel_futures=True)
