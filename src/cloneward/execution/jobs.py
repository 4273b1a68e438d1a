"""Pieces of work that can run in any process, and the threads, processes or Ray cluster that do them."""

import logging
import os
import signal
import socket
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pickle import PicklingError
from queue import SimpleQueue
from typing import Any
from urllib.parse import urlsplit

import loky
import psutil
import torch

from cloneward import errors
from cloneward.devices import CPU, one_thread
from cloneward.errors import ClonewardError, FatalTargetError, IncompleteError, InputError, logger
from cloneward.limits import machine_memory
from cloneward.progress import ProgressCallback

_WORKER_BYTES = 600 * 2**20
_GPU_WORKER_BYTES = 3 * 2**30
_MOST_ON_A_GPU = 4
"""Processes take turns on a GPU, so more of them only help while some are busy on the CPU."""
_MOST_ON_WINDOWS = 60
"""Windows cannot wait for many more processes at once."""
_RAY_RETRIES = 3
_DIED = "A worker process died, perhaps for lack of memory. Run the command again with fewer --workers."


@dataclass(frozen=True, eq=False)
class Job:
    """A job is a function with its arguments, and what to do with its value."""

    title: str
    function: Callable[..., Any]
    """Called with `arguments` and `report`, a callback for the fraction that is done."""
    arguments: Mapping[str, Any]
    """A cluster stores each value once, however many jobs share it."""
    on_result: Callable[[Any], None]
    """Given the function's value, in the process that made the job."""
    on_error: Callable[[ClonewardError], None] | None = None
    """Given the error if the job is lost. Without it, the error ends all the work."""
    cost: float = 1.0
    """Roughly its seconds, to start the longest first and to weigh progress."""
    memory: int = 0
    threaded: bool = False
    """Whether to use a thread, which shares this process's backbones and torch's global generator."""


Reporter = Callable[[Job, float], None]
Outcomes = Generator[tuple[Job, Any]]
"""Each job as it ends, with its value or its ClonewardError."""
_Reports = SimpleQueue[tuple[int, float]]
"""The `id` of a job, and the fraction of it that is done."""
_Pool = tuple[Callable[[Job], futures.Future[Any]], _Reports]


def call(function: Callable[..., Any], arguments: Mapping[str, Any], report: Callable[[float], None]) -> Any:
    """Do a job on one thread, and return its value, or an error that can cross to another process."""
    try:
        with one_thread():
            return function(**arguments, report=report)
    except Exception as error:
        logger.debug("A job failed.", exc_info=True)
        return error if isinstance(error, ClonewardError) else IncompleteError(errors.explain(error))


class Workers:
    """The executor for this machine uses as many threads or processes as its cores and memory allow."""

    shares_files = True
    """Whether a job can read and write this machine's files, as a checkpoint needs."""

    def __init__(self, count: int | None = None, device: torch.device = CPU) -> None:
        self._count, self._device = count, device

    def worker_count(self, job_bytes: int = 0) -> int:
        available = machine_memory().available
        if job_bytes > available:
            cause = f"One run needs about {job_bytes / 2**30:.1f} GB and {available / 2**30:.1f} GB are free."
            raise InputError(f"{cause} Lower --budget or --evaluation-images, or use smaller images.")
        count = min(loky.cpu_count(), available // (_WORKER_BYTES + job_bytes))
        if self._device.type == "cuda":
            free = torch.cuda.mem_get_info(self._device)[0]
            count = min(count, _MOST_ON_A_GPU, free // (_GPU_WORKER_BYTES + job_bytes))
        elif self._device.type != "cpu":
            count = 1
        count = self._count or max(1, count)
        return min(count, _MOST_ON_WINDOWS) if sys.platform == "win32" else count

    def run(self, jobs: Sequence[Job], report: Reporter) -> Outcomes:
        for threaded in (True, False):
            waiting = deque(job for job in jobs if job.threaded == threaded)
            count = min(len(waiting), self.worker_count(max((job.memory for job in waiting), default=0)))
            if count == 1:
                yield from ((job, _do_here(job, report)) for job in waiting)
            while count > 1 and waiting:  # again with a new pool, if a worker dies
                with _threads(count, self._device) if threaded else _processes(count) as pool:
                    yield from _run_on(pool, count, waiting, report)


def _do_here(job: Job, report: Reporter) -> Any:
    return call(job.function, job.arguments, partial(report, job))


def _run_on(pool: _Pool, count: int, waiting: deque[Job], report: Reporter) -> Outcomes:
    """Only `count` jobs are in the pool at a time, so a worker's death leaves the others waiting."""
    (submit, reports), running = pool, dict[futures.Future[Any], Job]()
    by_id = {id(job): job for job in waiting}
    while True:
        with suppress(futures.BrokenExecutor):
            while waiting and len(running) < count:
                future = submit(waiting[0])
                running[future] = waiting.popleft()
        if not running:
            return
        ended, _ = futures.wait(running, timeout=0.1, return_when=futures.FIRST_COMPLETED)
        while not reports.empty():
            number, done = reports.get()
            report(by_id[number], done)
        for future in ended:
            job = running.pop(future)
            try:
                outcome = future.result()
            except futures.BrokenExecutor:
                outcome = IncompleteError(_DIED)
            except PicklingError:  # such as a lock inside a user's module, which cannot leave this process
                outcome = _do_here(job, report)
            yield job, outcome


@contextmanager
def _threads(count: int, device: torch.device) -> Iterator[_Pool]:
    reports, stopping = _Reports(), threading.Event()

    def report(job: Job, done: float) -> None:
        if stopping.is_set():  # a thread cannot be killed
            raise futures.CancelledError
        reports.put((id(job), done))

    # torch loads a GPU's solvers on first use, and fails if two threads get there together.
    torch.linalg.cholesky(torch.ones(1, 1, device=device))
    with one_thread(), torch.random.fork_rng(devices=[]), futures.ThreadPoolExecutor(count) as pool:
        try:
            yield lambda job: pool.submit(_do_here, job, report), reports
        finally:
            stopping.set()


@contextmanager
def _processes(count: int) -> Iterator[_Pool]:
    """Unlike multiprocessing's, loky's processes do not run the user's script a second time."""
    reports = loky.backend.get_context().SimpleQueue()
    start = partial(_start_worker, reports, os.getpid(), logger.isEnabledFor(logging.DEBUG))
    pool = loky.ProcessPoolExecutor(count, initializer=start, env={"OMP_NUM_THREADS": "1"})
    # loky replaces a worker that has grown, which is no fault.
    warnings.filterwarnings("ignore", "A worker (stopped|was restarted) while", module="loky")

    def submit(job: Job) -> Any:
        # A new process inherits this, and so prints no traceback for a Ctrl-C during its imports.
        in_main = threading.current_thread() is threading.main_thread()
        before = signal.signal(signal.SIGINT, signal.SIG_IGN) if in_main else None
        try:
            return pool.submit(call, job.function, job.arguments, partial(_report_to_parent, id(job)))
        finally:
            if before is not None:
                signal.signal(signal.SIGINT, before)

    try:
        yield submit, reports
    finally:
        pool.shutdown(kill_workers=True)


_parent_reports: _Reports
"""Set only in a worker process."""


def _start_worker(reports: _Reports, parent: int, debug: bool) -> None:
    global _parent_reports
    _parent_reports = reports
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    if debug:
        errors.log_tracebacks()


def _end_with(parent: int) -> None:
    """A parent that is killed cannot stop its workers."""
    with suppress(psutil.NoSuchProcess):
        psutil.Process(parent).wait()
    os._exit(1)


def _report_to_parent(number: int, done: float) -> None:
    _parent_reports.put((number, done))


class Cluster:
    """The executor for Ray makes each job a task. Values travel through Ray, so no files need be shared."""

    shares_files = False

    def __init__(self, address: str, gpus_per_job: float = 0) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            import ray
        except ImportError as error:
            raise InputError("--ray needs Ray. Install cloneward with its `ray` extra.") from error
        try:
            _knock(address)
            ray.init(address, ignore_reinit_error=True, log_to_driver=False, logging_level=logging.ERROR)
        except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            cause = f"No Ray cluster answers at {address}: {errors.first_line(error).rstrip('.')}."
            raise InputError(f"{cause} Start one with `ray start --head`.") from error
        cpus, gpus = (ray.cluster_resources().get(kind, 0) for kind in ("CPU", "GPU"))
        if gpus_per_job > gpus:
            raise InputError(f"The cluster at {address} has too few GPUs. Lower --gpus-per-run, even to 0.")
        self.hardware = f"a Ray cluster with {cpus:g} CPUs and {gpus:g} GPUs"
        self._gpus, self._slots = gpus_per_job, min(cpus, gpus / gpus_per_job) if gpus_per_job else cpus

    def worker_count(self) -> int:
        return max(1, int(self._slots))

    def run(self, jobs: Sequence[Job], report: Reporter) -> Outcomes:
        import ray

        # Ray tries a task again when its worker or node is lost. Runs are seeded, so it ends the same.
        task = ray.remote(num_cpus=1, num_gpus=self._gpus, max_retries=_RAY_RETRIES)(_work)
        shared = {id(value): value for job in jobs for value in job.arguments.values()}
        stored, pending = {key: ray.put(value) for key, value in shared.items()}, {}
        for job in jobs:
            arguments = {name: stored[id(value)] for name, value in job.arguments.items()}
            pending[task.remote(job.function, self._gpus > 0, **arguments)] = job
        try:
            while pending:
                (ready,), _ = ray.wait(list(pending))
                try:
                    outcome = ray.get(ready)
                except ray.exceptions.RayError as error:
                    outcome = IncompleteError(f"Ray lost the job: {errors.first_line(error)}")
                yield pending.pop(ready), outcome
        finally:
            for unfinished in pending:
                ray.cancel(unfinished, force=True)


def _work(function: Callable[..., Any], has_gpu: bool, /, **arguments: Any) -> Any:
    if not has_gpu:  # Ray shows such a task all of the node's GPUs, and every task would take the first
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return call(function, arguments, lambda done: None)


def _knock(address: str) -> None:
    """Ray itself waits many minutes for an address where nothing listens."""
    if address != "auto":
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.port is None:
            raise ValueError("write HOST:PORT, ray://HOST:PORT or auto")
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()


Executor = Workers | Cluster


def run_jobs(task: str, jobs: Sequence[Job], executor: Executor, progress: ProgressCallback) -> None:
    """Run every job, and hand on each value as it arrives, so that an interruption loses no finished work."""
    if not jobs:
        return
    total = sum(job.cost for job in jobs)
    done: dict[Job, float] = {}

    def report(job: Job, fraction: float) -> None:
        done[job] = fraction * job.cost
        progress(task, min(sum(done.values()) / total, 0.999))
        progress(f"  {job.title}", fraction)

    progress(task, 0)
    with closing(executor.run(sorted(jobs, key=lambda job: -job.cost), report)) as outcomes:
        for job, outcome in outcomes:
            if not isinstance(outcome, ClonewardError):
                job.on_result(outcome)
            elif isinstance(outcome, FatalTargetError):
                raise outcome
            elif job.on_error is None:
                raise type(outcome)(f"Stopped in {job.title!r}. {outcome}")
            else:
                job.on_error(outcome)
            report(job, 1)
    progress(task, 1)
