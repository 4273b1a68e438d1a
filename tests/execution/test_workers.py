"""Threads, processes and Ray, also on systems that the tests do not run on."""

import multiprocessing
import os
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import torch

from cloneward.execution.jobs import Cluster, Job, Workers, run_jobs
from cloneward.progress import silent

pytestmark = pytest.mark.slow


def test_workers_are_processes_of_their_own_and_report_their_progress():
    def work(report):
        report(0.5)
        return os.getpid()

    results, reports = [], []
    jobs = [Job(title, work, {}, results.append) for title in "ab"]
    run_jobs("all", jobs, Workers(2), lambda *report: reports.append(report))
    assert len(results) == 2 and os.getpid() not in results
    assert {("  a", 0.5), ("  b", 0.5)} <= set(reports)


@pytest.mark.parametrize("threaded", [True, False])
def test_ctrl_c_stops_the_workers(threaded):
    def work(report):
        while True:
            report(0.5)
            time.sleep(0.01)

    def interrupt(task, done):
        if done:
            workers.extend(multiprocessing.active_children())
            raise KeyboardInterrupt

    workers, jobs = [], [Job("job", work, {}, pytest.fail, threaded=threaded) for _ in range(3)]
    with pytest.raises(KeyboardInterrupt):
        run_jobs("all", jobs, Workers(2), interrupt)
    assert threaded or len(workers) >= 2
    assert not any(worker.is_alive() for worker in workers)


def test_windows_gets_no_more_workers_than_it_can_wait_for(monkeypatch):
    monkeypatch.setattr("cloneward.execution.jobs.sys", SimpleNamespace(platform="win32"))
    assert Workers(128).worker_count() == 60


@pytest.mark.parametrize(("share", "visible"), [(0, ""), (0.5, "3")])
def test_a_ray_task_sees_only_a_gpu_that_it_has_reserved(monkeypatch, share, visible):
    ray = SimpleNamespace(
        init=lambda *address, **options: None,
        cluster_resources=lambda: {"CPU": 8, "GPU": 4},
        remote=lambda **needs: lambda work: SimpleNamespace(remote=work),
        wait=lambda pending: (pending[:1], pending[1:]),
        get=lambda finished: finished,
    )
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    seen = []
    job = Job("job", lambda report: os.environ["CUDA_VISIBLE_DEVICES"], {}, seen.append)
    run_jobs("all", [job], Cluster("auto", share), silent)
    assert seen == [visible]


def test_the_solvers_are_loaded_before_any_thread_needs_them(monkeypatch):
    callers = []
    monkeypatch.setattr(torch.linalg, "cholesky", lambda matrix: callers.append(threading.current_thread()))
    job = Job("job", lambda report: torch.linalg.cholesky(torch.eye(2)), {}, str, threaded=True)
    run_jobs("all", [job, job], Workers(2), silent)
    assert [caller is threading.current_thread() for caller in callers] == [True, False, False]
