"""One target of one grid, as an audit: its defenses, its runs, and where each sits in the grid."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from cloneward.data.load import open_images
from cloneward.evaluation.audit import Audit
from cloneward.evaluation.planning.runs import AttackerData, makes_sense
from cloneward.evaluation.result import Result, RunResult
from cloneward.experiments.grid import Grid
from cloneward.experiments.records import Observation, Place, observe_run, observe_target
from cloneward.experiments.target_cache import TargetCache
from cloneward.hardening.fit import CachedDefenseFit, DefenseData, check_fits, check_hardenable, trial_key
from cloneward.loading.inputs import open_inputs
from cloneward.options.model import ModelOptions
from cloneward.settings import format_count


@dataclass(frozen=True)
class _Guarded:
    """One defense as fitted once, and the seeds that attack it."""

    label: str
    seeds: tuple[int, ...]
    fitting: CachedDefenseFit | None


class TargetAudit:
    def __init__(self, grid: Grid, data: str, target: str, bench: TargetCache, device: str) -> None:
        self.grid, self.place = grid, {"data": data, "target": target}
        self._options = grid.shared_options(device)
        recipe = grid.targets()[target]
        sizes = {} if isinstance(recipe, str) else recipe.model_dump(include={"resize", "crop"})
        inputs = open_inputs(bench.model_file(data, recipe), bench.data(data), ModelOptions(**sizes))
        check_hardenable(inputs.target)
        pool = None if grid.pool is None else open_images(bench.locate(grid.pool), inputs.fit).loaded()
        self.study = Audit(
            inputs, self._options, AttackerData.gather(inputs.data.train, grid.known_images, pool)
        )
        self._run_places: dict[str, Place] = {}
        self._guarded: dict[str, _Guarded] = {}
        owner_data = None
        for label, defense in grid.defenses().items():
            if defense is None:
                self._guarded["none"] = _Guarded(label, grid.seed, None)
                continue
            check_fits(inputs.target, defense)
            owner_data = owner_data or DefenseData.gather(inputs.data, None, grid.max_accuracy_drop)
            for seed in grid.seed if grid.refit else (0,):
                key, drop = trial_key(seed), grid.max_accuracy_drop
                fitting = CachedDefenseFit(inputs.target, defense, owner_data, drop, key, seed, bench.cache)
                name = f"{label}, fit {seed}" if grid.refit else label
                self._guarded[name] = _Guarded(label, (seed,) if grid.refit else grid.seed, fitting)

    @property
    def fittings(self) -> list[CachedDefenseFit]:
        return [guarded.fitting for guarded in self._guarded.values() if guarded.fitting]

    def plan(self) -> None:
        """Once the defenses are fitted."""
        for name, guarded in self._guarded.items():
            if guarded.fitting:
                self.study.targets[name], calibration = guarded.fitting.outcome()
                self.study.within_limit[name] = calibration.within_limit
            for cell, treatment, seed in product(self.grid.cells(), self.grid.treatment, guarded.seeds):
                if not makes_sense(cell.attack, cell.answers, treatment):
                    continue
                chosen = self._options.changed(
                    attack=(cell.attack,),
                    answers=cell.answers,
                    clone=cell.clone,
                    budget=cell.budget,
                    treatment=(treatment,),
                    seed=seed,
                )
                (run,) = self.study.add(name, self.study.targets[name], chosen)
                self._run_places[run.id] = {
                    **self.place,
                    "defense": guarded.label,
                    "attack": cell.label,
                    "answers": cell.answers,
                    "treatment": treatment,
                    "clone": cell.clone,
                    "budget": format_count(cell.budget),
                }

    def placed_runs(self, result: Result) -> list[tuple[Place, RunResult]]:
        return [(self._run_places[run.id], run) for run in result.runs]

    def observe(self, result: Result) -> Iterator[tuple[str, Observation]]:
        """Each with a name, by which two grids that measured the same thing are told to count it once."""
        for target in result.targets:
            if guarded := self._guarded.get(target.defense):
                place = self.place | {"defense": guarded.label}
                fit = guarded.seeds[0] if guarded.fitting and self.grid.refit else 0
                yield from ((f"fit {fit}", seen) for seen in observe_target(place, target))
        for run_place, run in self.placed_runs(result):
            yield from ((f"seed {run.seed}", seen) for seen in observe_run(run_place, run))
