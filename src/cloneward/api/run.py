"""`cloneward.run`."""

from collections.abc import Callable
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Unpack

from cloneward.api.keywords import Kwargs, entry_point
from cloneward.api.types import RunKwargs
from cloneward.data.downloads import cache_folder
from cloneward.devices import choose_device, describe_hardware
from cloneward.errors import InputError
from cloneward.evaluation.audit import run_audits
from cloneward.execution.jobs import Cluster, Workers
from cloneward.experiments.records import observe_effects
from cloneward.experiments.result import PRODUCTS, Outcome, pivot_charts, pivot_table, write_outcome
from cloneward.experiments.runner import TargetCache, describe_plan, prepare_audits
from cloneward.experiments.spec import Experiment, read_experiment
from cloneward.experiments.timing import observe_timing
from cloneward.options.commands import RunOptions
from cloneward.progress import ProgressCallback, silent
from cloneward.reporting.page import write_result
from cloneward.storage.output_folder import open_output_dir


@entry_point
def run(
    experiment: str | Path | Experiment,
    out: str | Path,
    *,
    progress: ProgressCallback = silent,
    announce: Callable[[list[str]], None] = lambda plan: None,
    **options: Unpack[RunKwargs],
) -> Outcome:
    """Run a grid of attacks and defenses, and write its tables and plots.

    Args:
        experiment: The TOML file that describes the grid.
        out, progress: As for `audit`.
        announce: Called before the work starts with the plan, as lines of text.
        **options: The experiment options of docs/reference.md.

    Example:
        outcome = cloneward.run("benchmarks/attacks.toml", "results/", scale="cpu")
    """
    settings, out = Kwargs(options, RunOptions)[RunOptions], Path(out)
    if settings.ray and settings.device.startswith("cuda") and not settings.gpus_per_run:
        raise InputError("On a cluster, a run sees only the GPU that it reserves. Set --gpus-per-run.")
    folders = [settings.data_dir] if settings.data_dir else []
    if not isinstance(experiment, Experiment):
        folders.append(Path(experiment).parent)
        experiment = read_experiment(Path(experiment), settings.scale)
    cache = TargetCache(folders, settings.cache or cache_folder() / "trained", progress)
    executor = (
        Cluster(settings.ray, settings.gpus_per_run)
        if settings.ray
        else Workers(settings.workers, choose_device(settings.device))
    )
    announce(describe_plan(experiment, cache, settings.device, executor.worker_count()))
    hardware = describe_hardware(choose_device(settings.device))
    if isinstance(executor, Cluster):
        hardware = f"Runs on {executor.hardware}, driven from {hardware}"
    if settings.dry_run:
        return Outcome(experiment, hardware)

    identity = {
        "cloneward version": version("cloneward"),
        **experiment.model_dump(include={"grids", "timing"}),
    }
    names = [name for grid in experiment.grids for name in (*grid.target, *grid.clone)]
    inputs = [*names, *(cache.locate(name) for name in names if isinstance(name, str))]
    with open_output_dir(out, identity, settings.overwrite, PRODUCTS, inputs) as folder, ExitStack() as stack:
        if folder.notes:
            announce(list(folder.notes))
        audits = prepare_audits(experiment, cache, executor, settings.device, progress)
        planned = [stack.enter_context(audit.planned(out / "audits" / audit.name)) for audit in audits]
        results = {}
        for audit, result in zip(audits, run_audits(planned, executor, progress), strict=True):
            results[audit] = result.model_copy(update={"hardware": hardware})
            write_result(results[audit], out / "audits" / audit.name)
        named = {
            (name, seen.measure, *seen.place.items()): seen
            for audit, result in results.items()
            for name, seen in audit.observe(result)
        }
        placed = (each for audit, result in results.items() for each in audit.placed_runs(result))
        runs = list({(run.seed, *place.items()): (place, run) for place, run in placed}.values())
        observations = [*named.values(), *observe_effects(runs)]
        if experiment.timing:
            observations += observe_timing(experiment.timing, settings.device, progress)
        tables = [pivot_table(table, observations, experiment.published) for table in experiment.tables]
        outcome = Outcome(
            experiment,
            hardware,
            observations,
            [table for table in tables if table.rows],
            [chart for plot in experiment.plots for chart in pivot_charts(plot, runs)],
            {audit.name: result for audit, result in results.items()},
        )
        write_outcome(outcome, out)
    return outcome
