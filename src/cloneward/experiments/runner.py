"""Turn an experiment's grids into audits: train the targets, plan the runs, and say what they will cost."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import product
from pathlib import Path

from cloneward.data.images import Dataset
from cloneward.data.load import open_data, open_images
from cloneward.data.resize import ResizeSpec
from cloneward.devices import choose_device
from cloneward.errors import InputError, counted
from cloneward.evaluation.audit import Audit
from cloneward.evaluation.findings import grouped
from cloneward.evaluation.plan import AuditPlan, images_trained_on, training_seconds
from cloneward.evaluation.result import Result, RunResult
from cloneward.evaluation.runs import check_treatments
from cloneward.evaluation.train_target import train_target
from cloneward.evaluation.wording import duration
from cloneward.execution.jobs import Executor, Job, run_jobs
from cloneward.experiments.records import Observation, Place, observe_run, observe_target
from cloneward.experiments.spec import Experiment, Grid
from cloneward.experiments.timing import SHAPE
from cloneward.hardening.fit import CachedDefenseFit, DefenseData, check_fits, check_hardenable, trial_key
from cloneward.loading.inputs import open_inputs
from cloneward.models.training.trainer import RECIPES
from cloneward.models.zoo import ARCHITECTURES, DEFAULT_CLONE, weights_digest
from cloneward.options.commands import AuditOptions, TrainOptions
from cloneward.options.model import ModelOptions
from cloneward.progress import ProgressCallback
from cloneward.randomness import generator
from cloneward.settings import format_count
from cloneward.source_digest import source_digest
from cloneward.storage.model_file import save_model
from cloneward.storage.output_folder import content_name, open_output_dir
from cloneward.targets.base import Target

_USUAL_EPOCHS = {"quick": 12} | {name: recipe.epochs for name, recipe in RECIPES.items()}
_FITTING_EPOCHS = 4
"""Fitting a defense that retrains costs about as much as this many plain epochs."""


class TargetCache:
    """The cache opens each data set once, and names the file in which each trained target is kept."""

    def __init__(self, data_folders: list[Path], folder: Path, progress: ProgressCallback) -> None:
        self._data_folders, self.folder = data_folders, folder
        # Decoded here, since a cluster's nodes may not see these files.
        self.data = lru_cache(lambda name: open_data(self.locate(name), None, progress).loaded(progress))
        self._digest = lru_cache(lambda name: (self.data(name).train or self.data(name).test).digest())

    def locate(self, name: str) -> Path | str:
        """A file or folder of that name if there is one. Otherwise the name may be a download's."""
        paths = (folder / f"{name}{suffix}" for folder in self._data_folders for suffix in ("", ".npz"))
        return next((path for path in paths if path.exists()), name)

    def model_file(self, data: str, target: TrainOptions | str) -> Path:
        if isinstance(target, str):
            return Path(self.locate(target))
        recipe = [self._digest(data), target.model_dump(exclude={"device"}), source_digest(train_target)]
        if target.arch not in ARCHITECTURES:
            recipe.append(weights_digest(target.arch))
        return self.folder / f"{content_name(target.arch, recipe)}.safetensors"

    def training_job(self, name: str, target: TrainOptions, device: str, checkpoints: bool) -> Job:
        path, options = self.model_file(name, target), target.changed(device=device)
        checkpoint = path.with_suffix(".checkpoint")

        def train(data: Dataset, report: Callable[[float], None]) -> Target:
            return train_target(data, options, checkpoint if checkpoints else None, lambda _, at: report(at))

        def save(trained: Target) -> None:
            save_model(trained, path)
            checkpoint.unlink(missing_ok=True)

        resized = open_data(self.data(name), ResizeSpec(None, target.resize, target.crop))
        return Job(f"training {target.arch} on {name}", train, {"data": resized}, save)


class GridAudit:
    """One audit covers the part of a grid that has one data set and one target."""

    def __init__(self, grid: Grid, data: str, target: str, cache: TargetCache, device: str) -> None:
        self.grid, self.place = grid, {"data": data, "target": target}
        self.name = content_name(f"{data} {target}", [self.place, grid.model_dump()])
        recipe = grid.targets()[target]
        sizes = {} if isinstance(recipe, str) else recipe.model_dump(include={"resize", "crop"})
        inputs = open_inputs(cache.model_file(data, recipe), cache.data(data), ModelOptions(**sizes))
        check_hardenable(inputs.target)
        pool, field = (
            None if name is None else open_images(cache.locate(name), inputs.resizing).loaded()
            for name in (grid.pool, grid.field)
        )
        owners_pool = None
        if pool and grid.share_pool:
            owners_pool, pool = pool.split(len(pool) // 2, generator("shared pool"))
        shared = grid.model_dump(include={"known_images", "evaluation_images", "transfer", "diagnose"})
        options = AuditOptions(**shared, device=device, defense_aware=False, backbone=("none",))
        self.plan = AuditPlan(inputs, options.changed(budget=max(grid.budget), field=grid.field), pool, field)
        self.plan.recorded = grid.model_dump(mode="json", exclude={"data", "target"})
        self._run_places: dict[str, Place] = {}
        self._fits: dict[str, CachedDefenseFit] = {}
        self._defended: dict[str, tuple[str, tuple[int, ...]]] = {}
        """By each target's name in the plan: the label of its defense, and the seeds that attack it."""
        self.defense_data: DefenseData | None = None
        for label, defense in grid.defenses().items():
            if defense is None:
                self._defended["none"] = label, grid.seed
                self._plan_runs("none", inputs.target)
                continue
            check_fits(inputs.target, defense)
            check_treatments(grid.treatment, defense)
            self.defense_data = self.defense_data or DefenseData.gather(inputs.data, None, owners_pool)
            fit = partial(CachedDefenseFit, inputs.target, defense, self.defense_data, grid.max_accuracy_drop)
            for seed in grid.seed if grid.refit else (0,):
                name = f"{label}, fit {seed}" if grid.refit else label
                self._defended[name] = label, (seed,) if grid.refit else grid.seed
                self._fits[name] = fit(trial_key(seed), seed, cache.folder)

    @contextmanager
    def planned(self, path: Path) -> Iterator[Audit]:
        # The runs on defenses are not planned yet, so the plan may not know the clones.
        weights = [weights_digest(clone) for clone in sorted({*self.grid.clone} - {*ARCHITECTURES})]
        with open_output_dir(path, self.plan.identity() | {"pretrained weights": weights}) as folder:
            yield Audit(self.plan, folder, self._fits, self._plan_runs)

    def _plan_runs(self, name: str, target: Target) -> None:
        label, seeds = self._defended[name]
        self.plan.targets[name] = target  # measured even if the grid has no attack
        for cell, seed in product(self.grid.cells(), seeds):
            shown = {"answers": cell.answers, "clone": cell.clone}
            chosen = {"attack": (cell.attack,), "budget": cell.budget, "treatment": (cell.treatment,)}
            (run,) = self.plan.add(name, target, self.plan.options.changed(**shown, **chosen, seed=seed))
            if run.budget < cell.budget:
                fix = "Lower `budget` to that, or name more images as `field`."
                raise InputError(f"{cell.label} sends each image once, and has {run.budget:,}. {fix}")
            shown |= {"attack": cell.label, "treatment": cell.treatment, "budget": format_count(cell.budget)}
            self._run_places[run.id] = {**self.place, "defense": label, **shown}

    def placed_runs(self, result: Result) -> list[tuple[Place, RunResult]]:
        """Those that did not fail, in the order of the grid's defenses."""
        runs = grouped((run for run in result.runs if run.status != "failed"), lambda run: run.defense)
        return [(self._run_places[run.id], run) for name in self._defended for run in runs.get(name, ())]

    def observe(self, result: Result) -> Iterator[tuple[str, Observation]]:
        """Each with a name, by which two grids that measured the same thing are told to count it once."""
        for target in result.targets:
            if target.defense in self._defended:
                label, seeds = self._defended[target.defense]
                seed = seeds[0] if target.defense in self._fits and self.grid.refit else 0
                place = self.place | {"defense": label}
                yield from ((f"fit {seed}", seen) for seen in observe_target(place, target))
        for run_place, run in self.placed_runs(result):
            yield from ((f"seed {run.seed}", seen) for seen in observe_run(run_place, run))


def prepare_audits(
    experiment: Experiment, cache: TargetCache, executor: Executor, device: str, progress: ProgressCallback
) -> list[GridAudit]:
    """Train each target that the cache lacks, once however many grids use it, and return their audits."""
    wanted = [(grid, *pair) for grid in experiment.grids for pair in product(grid.data, grid.targets())]
    training = {}
    for grid, data, label in wanted:
        target = grid.targets()[label]
        if isinstance(target, TrainOptions) and not (path := cache.model_file(data, target)).exists():
            training[path] = cache.training_job(data, target, device, executor.shares_files)
    run_jobs("Training targets", list(training.values()), executor, progress)
    audits = [GridAudit(grid, data, label, cache, device) for grid, data, label in wanted]
    return list({audit.name: audit for audit in audits}.values())


def describe_plan(experiment: Experiment, cache: TargetCache, device: str, workers: int) -> list[str]:
    """Say how much work an experiment is, and roughly how long it will take."""
    runs = queries = fits = 0
    seconds, untrained, chosen = 0.0, {}, choose_device(device)
    for grid in experiment.grids:
        defenses = grid.defenses().values()
        repeats = len(grid.targets()) * len(defenses) * len(grid.seed)
        fitted = [defense for defense in defenses if defense] * (len(grid.seed) if grid.refit else 1)
        for name in grid.data:
            shape, size = cache.data(name).test.shape, len(cache.data(name).train or ())
            for target in grid.targets().values():
                arch = DEFAULT_CLONE if isinstance(target, str) else target.arch
                epoch = size * training_seconds(arch, shape, chosen)
                if not isinstance(target, str) and not (path := cache.model_file(name, target)).exists():
                    untrained[path] = epoch * (target.epochs or _USUAL_EPOCHS[target.recipe])
                fits += len(fitted)
                seconds += epoch * sum(_FITTING_EPOCHS if defense.needs_weights else 1 for defense in fitted)
            for cell in grid.cells() * repeats:
                seconds += images_trained_on(cell.budget) * training_seconds(cell.clone, shape, chosen)
                runs, queries = runs + 1, queries + cell.budget
    lines = [f"{experiment.title}, at {experiment.scale} scale."]
    if experiment.grids:
        total = (seconds + sum(untrained.values())) / min(workers, max(runs, fits, 1))
        lines += [
            f"Plan: {counted(len(untrained), 'target')} to train, {counted(fits, 'defense')} to fit or "
            f"reuse, and {counted(runs, 'run')} with {queries:,} queries in all.",
            f"From the start, that is roughly {duration(total)} on {counted(workers, 'worker')}.",
        ]
    if timing := experiment.timing:
        timed = len(timing.classes) * (len(timing.defense) + 1) + 3
        total = timed * timing.batches * timing.batch * training_seconds(timing.arch, SHAPE, chosen) / 2
        lines.append(f"Plan: time {', '.join(timing.defense)} on {timing.arch}, in about {duration(total)}.")
    return lines
