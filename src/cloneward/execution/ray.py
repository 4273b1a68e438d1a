"""Jobs on a Ray cluster. Inputs and results travel through Ray, so no file system need be shared."""

import logging
import os
import socket
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import urlsplit

from cloneward.errors import IncompleteError, InputError, first_line
from cloneward.execution.jobs import Job, Outcomes, Reporter, call

_RETRIES = 3


class Cluster:
    """The executor for a Ray cluster makes each job a task."""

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
            cause = f"No Ray cluster answers at {address}: {first_line(error).rstrip('.')}."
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
        task = ray.remote(num_cpus=1, num_gpus=self._gpus, max_retries=_RETRIES)(_work)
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
                    outcome = IncompleteError(f"Ray lost the job: {first_line(error)}")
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
