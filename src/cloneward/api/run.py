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
from cloneward.evaluation.result import RunResult
from cloneward.execution.jobs import Cluster, Workers
from cloneward.experiments.records import Observation, Place, observe_effects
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
    device = choose_device(settings.device)
    cluster = Cluster(settings.ray, settings.gpus_per_run) if settings.ray else None
    executor = cluster or Workers(settings.workers, device)
    announce(describe_plan(experiment, cache, settings.device, executor.worker_count()))
    hardware = (f"Runs on {cluster.hardware}, driven from " if cluster else "") + describe_hardware(device)
    if settings.dry_run:
        return Outcome(experiment, hardware)

    identity = {"cloneward version": version("cloneward")}
    identity |= experiment.model_dump(include={"grids", "timing"})
    names = [name for grid in experiment.grids for name in (*grid.target, *grid.clone)]
    inputs = [*names, *(cache.locate(name) for name in names if isinstance(name, str))]
    with open_output_dir(out, identity, settings.overwrite, PRODUCTS, inputs) as folder, ExitStack() as stack:
        if folder.notes:
            announce(list(folder.notes))
        audits = prepare_audits(experiment, cache, executor, settings.device, progress)
        planned = [stack.enter_context(audit.planned(out / "audits" / audit.name)) for audit in audits]
        # By their places, so that what two grids both measured counts once.
        results, named, placed = {}, dict[object, Observation](), dict[object, tuple[Place, RunResult]]()
        for audit, result in zip(audits, run_audits(planned, executor, progress), strict=True):
            results[audit.name] = result.model_copy(update={"hardware": hardware})
            write_result(results[audit.name], out / "audits" / audit.name)
            named |= {(name, seen.measure, *seen.place.items()): seen for name, seen in audit.observe(result)}
            placed |= {(run.seed, *place.items()): (place, run) for place, run in audit.placed_runs(result)}
        runs = list(placed.values())
        observations = [*named.values(), *observe_effects(runs)]
        if experiment.timing:
            observations += observe_timing(experiment.timing, settings.device, progress)
        tables = [pivot_table(table, observations, experiment.published) for table in experiment.tables]
        tables = [table for table in tables if table.rows]
        charts = [chart for plot in experiment.plots for chart in pivot_charts(plot, runs)]
        outcome = Outcome(experiment, hardware, observations, tables, charts, results)
        write_outcome(outcome, out)
    return outcome
