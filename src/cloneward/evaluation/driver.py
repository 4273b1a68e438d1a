"""Take planned audits to their results. `audit`, `compare` and `run` all come through here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from cloneward.evaluation.audit import Audit
from cloneward.evaluation.plan import AuditPlan
from cloneward.evaluation.result import Result
from cloneward.execution.jobs import Executor, Job, run_jobs
from cloneward.hardening.fit import CachedDefenseFit
from cloneward.progress import ProgressCallback
from cloneward.storage.output_folder import OutputDir
from cloneward.targets.base import Target

_LONG_SECONDS = 60
"""Of work, on all cores together. A shorter audit gives no interim result."""


class PlannedAudit(NamedTuple):
    """A planned audit has its folder, and any defenses that are still to be fitted and attacked."""

    plan: AuditPlan
    folder: OutputDir
    fits: Mapping[str, CachedDefenseFit]
    plan_runs: Callable[[str, Target], object]
    """Adds a hardened model to the plan under its label, with the runs on it."""
    settings: Mapping[str, Any]
    """What the result records besides the plan's settings."""
    expect_accuracy: float | None = None


def run_audits(
    audits: Sequence[PlannedAudit],
    executor: Executor,
    progress: ProgressCallback,
    interim: Callable[[Result], None] | None = None,
) -> list[Result]:
    """Score each model, fit its defenses and attack them all, on workers that the audits share.

    In a long audit that fits no defense, `interim` gets the result so far, once each thief has a clone.
    """
    started = [Audit.start(audit.plan, audit.folder, audit.expect_accuracy, progress) for audit in audits]
    fits = {fit.path: (fit, audit.plan.options.device) for audit in audits for fit in audit.fits.values()}
    jobs = [job for fit, device in fits.values() for job in fit.jobs(device)]
    run_jobs("Fitting defenses", jobs, executor, progress)
    for audit in audits:
        for label, fit in audit.fits.items():
            hardened, calibration = fit.fitted()
            audit.plan_runs(label, hardened)
            audit.plan.within_limit[label] = calibration.within_limit
    for each in started:
        each.resume()
    if interim and not fits and (first := started[0]).seconds_left > _LONG_SECONDS:
        settings = audits[0].settings
        jobs = _after_first_clones(first, lambda: interim(first.result(settings)), executor, progress)
    else:
        jobs = [job for each in started for job in each.jobs(executor.shares_files)]
    run_jobs("Attacking", jobs, executor, progress)
    return [each.result(audit.settings) for each, audit in zip(started, audits, strict=True)]


def _after_first_clones(
    audit: Audit, show: Callable[[], None], executor: Executor, progress: ProgressCallback
) -> list[Job]:
    """Show a first result, and return the jobs that are left. Those that go on from it show it again."""
    early = audit.jobs(first_clones=True)
    run_jobs("Making first clones", early, executor, progress)
    show()
    jobs, shown = audit.jobs(), {job.title for job in early}

    def finish(job: Job, value: Any) -> None:
        job.on_result(value)
        if job.title in shown and audit.seconds_left:
            show()

    return [replace(job, on_result=partial(finish, job)) for job in jobs]
