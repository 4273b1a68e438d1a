"""`run`: train the targets, fit the defenses, attack them, and lay out what was found."""

from collections.abc import Callable
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cloneward.data.downloads import cache_folder
from cloneward.devices import choose_device, describe_hardware
from cloneward.evaluation.result import Result
from cloneward.execution.jobs import Executor, run_jobs
from cloneward.execution.output_dir import OutputDir, content_name, open_output_dir
from cloneward.execution.processes import Processes
from cloneward.execution.ray import Cluster
from cloneward.experiments.estimate import describe_plan
from cloneward.experiments.pivot import lay_charts, lay_table
from cloneward.experiments.result import PRODUCTS, Outcome, write_outcome
from cloneward.experiments.spec import Experiment, read_experiment
from cloneward.experiments.target_audit import TargetAudit
from cloneward.experiments.target_cache import TargetCache
from cloneward.experiments.timing_records import observe_timing
from cloneward.options.experiment import RunOptions
from cloneward.options.training import TrainOptions
from cloneward.progress import Progress, silent
from cloneward.reporting.output import write_result


def run(
    experiment: str | Path | Experiment,
    out: str | Path,
    *,
    progress: Progress = silent,
    announce: Callable[[list[str]], None] = lambda plan: None,
    **options: Any,
) -> Outcome:
    """Run an experiment's grid through the code of `audit`. The same call resumes it.

    `options` are the fields of RunOptions.
    """
    settings = RunOptions.parse({name: value for name, value in options.items() if value is not None})
    folders = [settings.data_dir] if settings.data_dir else []
    if not isinstance(experiment, Experiment):
        folders.append(Path(experiment).parent)
        experiment = read_experiment(Path(experiment), settings.scale)
    bench = TargetCache(folders, settings.cache or cache_folder() / "trained", progress)
    executor = (
        Cluster(settings.ray, settings.gpus_per_run)
        if settings.ray
        else Processes(settings.workers, choose_device(settings.device))
    )
    announce(describe_plan(experiment, bench, settings.device, executor.worker_count()))
    hardware = describe_hardware(choose_device(settings.device))
    if isinstance(executor, Cluster):
        hardware = f"Runs on {executor.hardware}, driven from {hardware}"
    if settings.dry_run:
        return Outcome(experiment, hardware)

    identity = {
        "cloneward version": version("cloneward"),
        **experiment.model_dump(include={"grids", "timing"}),
    }
    with open_output_dir(Path(out), identity, settings.overwrite, PRODUCTS) as folder:
        subjects = _prepare(experiment, bench, executor, settings, progress)
        audits = _audit(subjects, folder, executor, hardware, progress)
        named = {
            (name, seen.measure, *seen.place.items()): seen
            for subject, result in audits.values()
            for name, seen in subject.observe(result)
        }
        observations = list(named.values())
        if experiment.timing:
            observations += observe_timing(experiment.timing, settings.device, progress)
        runs = [placed for subject, result in audits.values() for placed in subject.placed_runs(result)]
        tables = [lay_table(table, observations, experiment.published) for table in experiment.tables]
        outcome = Outcome(
            experiment,
            hardware,
            observations,
            [table for table in tables if table.rows],
            [chart for plot in experiment.plots for chart in lay_charts(plot, runs)],
            {name: result for name, (_, result) in audits.items()},
        )
        write_outcome(outcome, folder.path)
    return outcome


def _prepare(
    experiment: Experiment, bench: TargetCache, executor: Executor, settings: RunOptions, progress: Progress
) -> list[TargetAudit]:
    """Train and fit whatever the cache lacks, each thing once however many grids use it."""
    wanted = [
        (grid, data, *named)
        for grid in experiment.grids
        for data in grid.data
        for named in grid.targets().items()
    ]
    training = {
        path: bench.training_job(data, target, settings.device, executor.shares_files)
        for _, data, _, target in wanted
        if isinstance(target, TrainOptions) and not (path := bench.model_file(data, target)).exists()
    }
    run_jobs("Training targets", list(training.values()), executor, progress)
    subjects = [TargetAudit(grid, data, label, bench, settings.device) for grid, data, label, _ in wanted]
    fittings = {fitting.path: fitting for subject in subjects for fitting in subject.fittings}
    jobs = [job for fitting in fittings.values() for job in fitting.jobs(settings.device)]
    run_jobs("Fitting defenses", jobs, executor, progress)
    return subjects


def _audit(
    subjects: list[TargetAudit], folder: OutputDir, executor: Executor, hardware: str, progress: Progress
) -> dict[str, tuple[TargetAudit, Result]]:
    """Each subject is an audit with a folder of its own. Their runs share the workers."""
    named = {content_name(" ".join(s.place.values()), [s.place, s.grid.model_dump()]): s for s in subjects}
    audits = {}
    with ExitStack() as stack:
        for name, subject in named.items():
            subject.plan()
            study = subject.study
            study.begin(stack.enter_context(open_output_dir(folder.path / "audits" / name, study.identity())))
        jobs = [job for subject in named.values() for job in subject.study.jobs(executor.shares_files)]
        run_jobs("Attacking", jobs, executor, progress)
        for name, subject in named.items():
            result = subject.study.result(subject.grid.model_dump(mode="json", exclude={"data", "target"}))
            result = result.model_copy(update={"hardware": hardware})
            write_result(result, folder.path / "audits" / name)
            audits[name] = subject, result
    return audits
