"""Nothing is lost to Ctrl-C, a full disk, a dead worker or a second process."""

import json
import os
import shutil
import signal
import threading
import time

import psutil
import pytest

import cloneward
from cloneward.evaluation import run_attack as attempt
from cloneward.evaluation.result import RunResult
from cloneward.execution.jobs import Job, Workers, run_jobs
from cloneward.progress import silent
from cloneward.storage import weights as state_io
from cloneward.storage.output_folder import open_output_dir

pytestmark = pytest.mark.slow

OPTIONS = {"attack": "procedural:effort=0.2", "budget": 1000, "workers": 1}


def scores(result):
    return [(run.queries, run.accuracy, run.curve, run.answered_classes) for run in result.runs]


def test_an_interrupted_audit_goes_on_from_its_checkpoint(target, dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(attempt, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(attempt, "_WORK_PER_SAVE", 0)
    reports = []

    def interrupt(task, done):
        if "label" in task and 0.4 < done < 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cloneward.audit(target, dataset, tmp_path, progress=interrupt, **OPTIONS)
    resumed = cloneward.audit(
        target, dataset, tmp_path, progress=lambda *report: reports.append(report), **OPTIONS
    )

    attacked = [(task, done) for task, done in reports if "procedural" in task]
    assert attacked and all("label" in task and done > 0.4 for task, done in attacked)
    assert scores(resumed) == scores(cloneward.audit(target, dataset, **OPTIONS))
    assert not list(tmp_path.rglob("*.checkpoint"))


def test_a_full_disk_is_said_and_the_same_call_finishes_later(target, dataset, tmp_path, monkeypatch):
    fsync = os.fsync

    def fill_after_one_clone(descriptor):
        if len(list(tmp_path.glob("work/procedural*.json"))) == 1:
            raise OSError(28, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(cloneward.IncompleteError, match="No space left"):
        patch.setattr(os, "fsync", fill_after_one_clone)
        cloneward.audit(target, dataset, tmp_path, **OPTIONS)
    (kept,) = tmp_path.glob("work/procedural*.json")
    written = kept.stat().st_mtime_ns
    assert [run.status for run in cloneward.audit(target, dataset, tmp_path, **OPTIONS).runs] == ["ok", "ok"]
    assert kept.stat().st_mtime_ns == written


def test_a_damaged_checkpoint_counts_as_none(tmp_path):
    state_io.write_state(tmp_path / "state", {"queries": 3})
    assert state_io.read_state(tmp_path / "state")["queries"] == 3
    (tmp_path / "state").write_bytes((tmp_path / "state").read_bytes()[:100])
    assert state_io.read_state(tmp_path / "state") is None


def test_a_folder_in_use_or_holding_other_files_is_refused(tmp_path):
    with (
        open_output_dir(tmp_path, {}),
        pytest.raises(cloneward.InputError, match="in use"),
        open_output_dir(tmp_path, {}),
    ):
        pass
    (tmp_path / "cloneward.json").unlink()
    (tmp_path / "report.html").write_text("mine")
    with (
        pytest.raises(cloneward.InputError, match="there already"),
        open_output_dir(tmp_path, {}, overwrite=True),
    ):
        pass
    assert (tmp_path / "report.html").read_text() == "mine"


def test_a_stored_folder_of_format_1_resumes(tmp_path, pytestconfig):
    shutil.copytree(pytestconfig.rootpath / "tests/fixtures/folder-1", tmp_path, dirs_exist_ok=True)
    settings = json.loads((tmp_path / "cloneward.json").read_text())["settings"]
    (finished,) = tmp_path.glob("work/noise*.json")
    with open_output_dir(tmp_path, settings) as folder:
        assert folder.load(finished.stem, RunResult).queries == 300


def test_overwrite_discards_only_our_own_files(tmp_path):
    with open_output_dir(tmp_path, {"budget": 1}):
        (tmp_path / "result.json").write_text("old")
        (tmp_path / "notes.txt").write_text("mine")
    with open_output_dir(tmp_path, {"budget": 2}, overwrite=True):
        assert not (tmp_path / "result.json").exists() and (tmp_path / "notes.txt").exists()


def test_a_killed_worker_loses_only_the_jobs_in_progress_and_what_cannot_travel_runs_here():
    def work(value, report):
        if value == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if value == "wait":
            time.sleep(600)
        return os.getpid()

    kept, lost = [], []
    jobs = [
        Job("job", work, {"value": value}, kept.append, lost.append)
        for value in ("die", "wait", 1, threading.Lock(), 2)
    ]
    run_jobs("all", jobs, Workers(2), silent)
    assert len(kept) == 3 and kept.count(os.getpid()) == 1
    assert ["worker process died" in str(error) for error in lost] == [True, True]


def test_a_run_too_large_for_memory_is_refused_before_it_starts():
    job = Job("job", pytest.fail, {}, print, memory=2 * psutil.virtual_memory().total)
    with pytest.raises(cloneward.InputError, match="Lower --budget"):
        run_jobs("all", [job], Workers(1), silent)
