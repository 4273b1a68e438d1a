"""An experiment's plan in words, with a rough time from a few timed training steps."""

from cloneward.data.wording import counted
from cloneward.devices import choose_device
from cloneward.evaluation.planning.runs import makes_sense
from cloneward.evaluation.planning.time_estimate import images_trained_on, training_seconds
from cloneward.experiments.spec import Experiment
from cloneward.experiments.target_cache import TargetCache
from cloneward.models.zoo import DEFAULT_CLONE
from cloneward.reporting.text import duration
from cloneward.shape import ImageShape

_USUAL_EPOCHS = {"quick": 12, "meco-mnist": 10, "meco-cifar": 200}
_FITTING_EPOCHS = 4
"""Fitting a defense that retrains costs about as much as this many plain epochs."""


def describe_plan(experiment: Experiment, cache: TargetCache, device: str, workers: int) -> list[str]:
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
                count = repeats * sum(makes_sense(cell.attack, cell.answers, how) for how in grid.treatment)
                seconds += (
                    count * images_trained_on(cell.budget) * training_seconds(cell.clone, shape, chosen)
                )
                runs, queries = runs + count, queries + count * cell.budget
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
        shape = ImageShape(3, 32, 32)
        total = timed * timing.batches * timing.batch * training_seconds(timing.arch, shape, chosen) / 2
        lines.append(
            f"Plan: time {', '.join(timing.defense)} on {timing.arch}, in roughly {duration(total)}."
        )
    return lines
