"""Turn an experiment's grids into audits: train the targets, plan the runs, and say what they will cost."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path

from cloneward.data.images import Dataset
from cloneward.data.load import open_data, open_images
from cloneward.data.resize import ResizeSpec
from cloneward.devices import choose_device
from cloneward.errors import InputError, counted
from cloneward.evaluation.audit import Audit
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

    def __init__(self, folders: list[Path], cache: Path, progress: ProgressCallback) -> None:
        self._data_folders, self.folder, self._progress = folders, cache, progress
        self._data: dict[str, Dataset] = {}
        self._digests: dict[str, str] = {}

    def locate(self, name: str) -> Path | str:
        """A file or folder of that name if there is one. Otherwise the name may be a download's."""
        paths = (folder / f"{name}{suffix}" for folder in self._data_folders for suffix in ("", ".npz"))
        return next((path for path in paths if path.exists()), name)

    def data(self, name: str) -> Dataset:
        if name not in self._data:
            # Decoded here, since a cluster's nodes may not see these files.
            data = open_data(self.locate(name), None, self._progress).loaded(self._progress)
            self._data[name] = data
            self._digests[name] = (data.train or data.test).digest()
        return self._data[name]

    def model_file(self, data: str, target: TrainOptions | str) -> Path:
        if isinstance(target, str):
            return Path(self.locate(target))
        self.data(data)
        recipe = [self._digests[data], target.model_dump(exclude={"device"}), source_digest(train_target)]
        if target.arch not in ARCHITECTURES:
            recipe.append(weights_digest(target.arch))
        return self.folder / f"{content_name(target.arch, recipe)}.safetensors"

    def training_job(self, data: str, target: TrainOptions, device: str, checkpoints: bool) -> Job:
        path = self.model_file(data, target)
        checkpoint = path.with_suffix(".checkpoint")
        arguments = {
            "data": open_data(self.data(data), ResizeSpec(None, target.resize, target.crop)),
            "options": target.changed(device=device),
            "checkpoint": checkpoint if checkpoints else None,
        }
        return Job(f"training {target.arch} on {data}", _train, arguments, partial(_save, path, checkpoint))


def _train(
    data: Dataset, options: TrainOptions, checkpoint: Path | None, report: Callable[[float], None]
) -> Target:
    return train_target(data, options, checkpoint, lambda _, done: report(done))


def _save(path: Path, checkpoint: Path, trained: Target) -> None:
    save_model(trained, path)
    checkpoint.unlink(missing_ok=True)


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
            for seed in grid.seed if grid.refit else (0,):
                name = f"{label}, fit {seed}" if grid.refit else label
                self._defended[name] = label, (seed,) if grid.refit else grid.seed
                key, drop = trial_key(seed), grid.max_accuracy_drop
                fit = CachedDefenseFit(
                    inputs.target, defense, self.defense_data, drop, key, seed, cache.folder
                )
                self._fits[name] = fit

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
            options = self.plan.options.changed(
                attack=(cell.attack,), budget=cell.budget, treatment=(cell.treatment,), seed=seed, **shown
            )
            (run,) = self.plan.add(name, target, options)
            if run.budget < cell.budget:
                raise InputError(
                    f"{cell.label} sends each image once, and has {run.budget:,}. Lower `budget` to that, "
                    "or name more images as `field`."
                )
            shown |= {"attack": cell.label, "treatment": cell.treatment, "budget": format_count(cell.budget)}
            self._run_places[run.id] = {**self.place, "defense": label, **shown}

    def placed_runs(self, result: Result) -> list[tuple[Place, RunResult]]:
        """In the order of the grid's defenses."""
        return [
            (self._run_places[run.id], run)
            for name in self._defended
            for run in result.runs
            if run.defense == name
        ]

    def observe(self, result: Result) -> Iterator[tuple[str, Observation]]:
        """Each with a name, by which two grids that measured the same thing are told to count it once."""
        for target in result.targets:
            if target.defense in self._defended:
                label, seeds = self._defended[target.defense]
                seed = seeds[0] if target.defense in self._fits and self.grid.refit else 0
                yield from (
                    (f"fit {seed}", seen) for seen in observe_target(self.place | {"defense": label}, target)
                )
        for place, run in self.placed_runs(result):
            yield from ((f"seed {run.seed}", seen) for seen in observe_run(place, run))


def prepare_audits(
    experiment: Experiment, cache: TargetCache, executor: Executor, device: str, progress: ProgressCallback
) -> list[GridAudit]:
    """Train each target that the cache lacks, once however many grids use it, and return their audits."""
    wanted = [
        (grid, data, *named)
        for grid in experiment.grids
        for data in grid.data
        for named in grid.targets().items()
    ]
    training = {
        path: cache.training_job(data, target, device, executor.shares_files)
        for _, data, _, target in wanted
        if isinstance(target, TrainOptions) and not (path := cache.model_file(data, target)).exists()
    }
    run_jobs("Training targets", list(training.values()), executor, progress)
    audits = [GridAudit(grid, data, label, cache, device) for grid, data, label, _ in wanted]
    return list({audit.name: audit for audit in audits}.values())


def describe_plan(experiment: Experiment, cache: TargetCache, device: str, workers: int) -> list[str]:
    """Say how much work an experiment is, and roughly how long it will take."""
    chosen = choose_device(device)
    runs = queries = fits = 0
    seconds = 0.0
    untrained = {}
    for grid in experiment.grids:
        defenses = grid.defenses().values()
        repeats = len(grid.targets()) * len(defenses) * len(grid.seed)
        for name in grid.data:
            data = cache.data(name)
            shape, size = data.test.shape, len(data.train or ())
            for target in grid.targets().values():
                arch = DEFAULT_CLONE if isinstance(target, str) else target.arch
                epoch = size * training_seconds(arch, shape, chosen)
                if not isinstance(target, str) and not (path := cache.model_file(name, target)).exists():
                    untrained[path] = epoch * (target.epochs or _USUAL_EPOCHS[target.recipe])
                fitted = [d for d in defenses if d] * (len(grid.seed) if grid.refit else 1)
                fits += len(fitted)
                seconds += epoch * sum(_FITTING_EPOCHS if defense.needs_weights else 1 for defense in fitted)
            for cell in grid.cells():
                seconds += (
                    repeats * images_trained_on(cell.budget) * training_seconds(cell.clone, shape, chosen)
                )
                runs, queries = runs + repeats, queries + repeats * cell.budget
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
        lines.append(
            f"Plan: time {', '.join(timing.defense)} on {timing.arch}, in roughly {duration(total)}."
        )
    return lines
