import csv
import json
import statistics
from pathlib import Path

import pytest
import torch
from results import made_up_run

import cloneward
from cloneward.devices import CPU
from cloneward.evaluation.result import Point
from cloneward.execution.jobs import Workers
from cloneward.experiments.records import Observation, observe_effects, observe_run
from cloneward.experiments.result import pivot_table
from cloneward.experiments.runner import TargetCache, prepare_audits
from cloneward.experiments.spec import TableSpec, read_experiment
from cloneward.progress import silent

pytestmark = pytest.mark.slow

SHIPPED = sorted((Path(__file__).parents[2] / "experiments").glob("*.toml"))
FIXTURES = Path(__file__).parents[1] / "fixtures"
GRID = (FIXTURES / "experiment-1.toml").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def ran(data_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("experiment")
    (folder / "grid.toml").write_text(GRID)
    options, plans = {"data_dir": data_dir, "cache": folder / "cache", "workers": 1}, []
    outcome = cloneward.run(folder / "grid.toml", folder / "out", announce=plans.append, **options)
    return folder, options, outcome, plans[0]


def test_announces_its_plan(ran):
    assert "1 target to train, 1 defense to fit or reuse, and 8 runs with 2,400 queries" in ran[3][1]
    assert "roughly" in ran[3][2]


def test_tables_hold_mean_and_spread_with_the_papers_figure_apart(ran):
    folder, _, outcome, _ = ran
    (audit,) = outcome.audits.values()
    scores = [100 * run.accuracy for run in audit.runs if (run.defense, run.budget) == ("noisy", 400)]
    header, none, noisy = csv.reader((folder / "out/tables/table-1.csv").read_text().splitlines())
    assert header == ["defense", "200", "400", "400: paper"]
    assert noisy[2].startswith(f"{statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f}")
    assert (none[3], noisy[3]) == ("\N{EN DASH}", "12.34 ± 0.5")
    assert {path.suffix for path in (folder / "out/tables").iterdir()} == {".csv", ".md", ".tex", ".svg"}
    assert "A &lt;small&gt; grid" in (folder / "out/report.html").read_text()
    assert json.loads((folder / "out/result.json").read_text())["format"] == 1


def test_the_result_keeps_every_key_of_format_1(ran):
    stored = json.loads((FIXTURES / "experiment-result-1.json").read_text())
    written = json.loads((ran[0] / "out/result.json").read_text())
    assert stored.keys() <= written.keys()
    assert stored["observations"][0].keys() <= written["observations"][0].keys()
    assert {seen["measure"] for seen in stored["observations"]} <= {
        seen["measure"] for seen in written["observations"]
    }


def test_gives_the_scores_of_audit(ran, data_dir):
    folder, _, outcome, _ = ran
    (model,) = (folder / "cache").glob("*.safetensors")
    options = {
        "attack": "noise:effort=0.1",
        "clone": "lenet5-fifth",
        "budget": 200,
        "answers": "probabilities",
    }
    (alone,) = cloneward.audit(model, data_dir / "toy.npz", **options, workers=1).runs
    (audit,) = outcome.audits.values()
    assert [run.curve for run in audit.runs if run.id == alone.id] == [alone.curve]


def test_a_table_shows_only_the_values_that_it_names(ran):
    folder, options, outcome, _ = ran
    narrow = GRID.replace('rows = "defense"', 'rows = "defense"\nwhere = { defense = "noisy" }')
    (folder / "narrow.toml").write_text(narrow)
    (table, *_) = cloneward.run(folder / "narrow.toml", folder / "narrow", **options).tables
    assert [row[-3:] for row in table.rows] == [outcome.tables[0].rows[1][-3:]]


def test_budgets_rise_and_other_values_keep_their_order():
    places = [{"defense": defense, "budget": budget} for defense in "za" for budget in ("1M", "1,500", "20k")]
    spec = TableSpec(rows="defense", columns="budget")
    table = pivot_table(spec, [Observation(place, "accuracy", 0.5) for place in places], [])
    assert list(table.header) == ["defense", "1,500", "20k", "1M"]
    assert [row[0] for row in table.rows] == ["z", "a"]


def test_the_largest_fall_is_taken_in_the_second_half_of_a_run():
    scores = {1000: 0.9, 3000: 0.2, 5000: 0.7, 7000: 0.6, 9000: 0.8, 10_000: 0.4}
    curve = [Point(queries=queries, accuracy=score, fidelity=score) for queries, score in scores.items()]
    figures = {seen.measure: seen.value for seen in observe_run({}, made_up_run(curve=curve))}
    assert figures["largest_fall"] == pytest.approx(0.1)


def placed(defense, budget, *curve):
    points = [Point(queries=queries, accuracy=score, fidelity=score) for queries, score in curve]
    run = made_up_run().model_copy(
        update={"budget": budget, "queries": budget, "curve": points, "accuracy": curve[-1][1]}
    )
    return {"defense": defense, "attack": "dfme", "budget": str(budget)}, run


def test_the_curve_is_read_at_shares_of_the_budget():
    seen = observe_run(*placed("none", 1600, (100, 0.2), (400, 0.4), (1600, 0.8)))
    curve = {each.place["queries"]: each.value for each in seen if each.measure == "accuracy_so_far"}
    assert list(curve.values()) == pytest.approx([0.2, 0.3, 0.4, 0.6, 0.8], abs=1e-3)
    assert list(curve)[:4] == ["100", "200", "400", "800"]


def test_the_curve_is_not_read_before_its_first_point():
    seen = observe_run(*placed("none", 1600, (300, 0.4), (1600, 0.8)))
    assert [each.place["queries"] for each in seen if "queries" in each.place] == ["400", "800", "1,600"]


def test_a_collapsed_run_is_no_proof_that_a_defense_works():
    place, run = placed("noisy", 400, (400, 0.1))
    runs = [placed("none", 400, (400, 0.6)), (place, run.model_copy(update={"status": "inconclusive"}))]
    assert [seen.inconclusive for seen in observe_effects(runs)] == [True, True]


@pytest.mark.parametrize(("score", "factor"), [(0.9, 1), (0.7, 2), (0.6, 4), (0.4, 8)])
def test_a_defenses_factor_is_read_from_whole_runs_and_then_from_the_smallest_curve(score, factor):
    runs = [
        placed("none", 400, (100, 0.2), (400, 0.6)),
        placed("none", 1600, (400, 0.1), (1600, 0.8)),
        placed("noisy", 1600, (1600, score)),
        placed("noisy", 50, (50, 0.1)),  # no undefended run has this budget
    ]
    effects = {seen.measure: seen.value for seen in observe_effects(runs)}
    assert effects == pytest.approx({"points_taken": 0.8 - score, "query_factor": factor})


def test_a_shared_pool_gives_the_defense_and_the_thief_different_images(ran, tmp_path):
    _, options, _, _ = ran
    (tmp_path / "grid.toml").write_text(
        '[grid]\ndata = "toy"\ntarget = "lenet5"\npool = "toy"\nshare_pool = true\ndefense = "edm"'
    )
    cache = TargetCache([options["data_dir"]], options["cache"], silent)
    experiment = read_experiment(tmp_path / "grid.toml", "cpu")
    (audit,) = prepare_audits(experiment, cache, Workers(1, CPU), "cpu", silent)
    owners, thiefs = audit.defense_data.pool, audit.plan.attacker_data.pool
    assert len(owners) + len(thiefs) == len(cache.data("toy").train)
    assert torch.cdist(owners.floats().flatten(1), thiefs.floats().flatten(1)).min() > 0.1


def test_a_thief_with_half_the_pool_is_not_mixed_with_one_who_has_it_all(tmp_path):
    grid = '[grid]\ndata = "toy"\ntarget = "lenet5"\npool = "toy"\nattack = "knockoff"\n'
    (tmp_path / "grid.toml").write_text(f"{grid}[[scale.cpu]]\n[[scale.cpu]]\nshare_pool = true")
    with pytest.raises(cloneward.InputError, match="knockoff means two things"):
        read_experiment(tmp_path / "grid.toml", "cpu")


def test_resumes_and_reuses_what_was_trained(ran):
    folder, options, outcome, _ = ran
    tasks = set()
    again = cloneward.run(
        folder / "grid.toml", folder / "out", progress=lambda task, _: tasks.add(task), **options
    )
    assert not {"Training targets", "Fitting defenses", "Attacking"} & tasks
    assert again.tables == outcome.tables


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seed =", "seeds =", "Did you mean 'seed'"),
        ('"noise"', '"noize"', "Did you mean 'noise'"),
        ('"noise"', '"knockoff"', "`pool`"),
        ('"0.4k"', '"many"', "budget cannot be"),
        ('rows = "defense"', 'measures = "acuracy"', "Did you mean 'accuracy'"),
        ('"none", {', '"randp", "randp:max_l1=1", {', "comes twice"),
        ("seed =", 'answers = "label"\ntreatment = "floor"\nseed =', "no attack can use"),
        ("[[plot]]", '[[scale.cpu]]\n[[scale.cpu]]\nattack = "noise"\n[[plot]]', "noise means two things"),
        ("[grid]", "[scale.paper]", "no scale 'cpu'"),
    ],
)
def test_a_mistake_in_the_file_is_named_before_any_work(tmp_path, old, new, message):
    (tmp_path / "grid.toml").write_text(GRID.replace(old, new))
    with pytest.raises(cloneward.InputError, match=message):
        cloneward.run(tmp_path / "grid.toml", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def brief(grid):
    """The grid's last target, defense and attack for a few steps, with small networks."""
    target = next(reversed(grid.targets().values())).changed(arch="lenet5-fifth", epochs=1)
    label, defense = next(reversed(grid.defenses().items()))
    if defense:
        short = {"epochs": min(defense.epochs or 1, 1)} if "epochs" in type(defense).model_fields else {}
        short |= {"steps": 5} if "steps" in type(defense).model_fields else {}
        defense = {"name": defense.name, "label": label, **defense.model_dump(), **short}
    return grid.changed(
        data=grid.data[-1:],
        target=(target.model_dump(),),
        defense=(defense or "none",),
        attack=grid.attack[-1:],
        clone=("lenet5-fifth",),
        budget=(60,),
        seed=(0,),
    )


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_each_shipped_experiment_is_valid_and_runs_for_a_few_steps(path, data_dir, tmp_path):
    assert read_experiment(path, "paper").scale == "paper"
    experiment = read_experiment(path, "cpu")
    timing = experiment.timing and experiment.timing.changed(arch="lenet5", batch=4, batches=2)
    unfiltered = tuple(table.changed(where={}) for table in experiment.tables)
    grids = tuple(map(brief, experiment.grids))
    if any("query_factor" in table.measures for table in unfiltered):  # it compares with no defense
        grids += (grids[0].changed(defense=("none",)),)
    experiment = experiment.changed(grids=grids, timing=timing, tables=unfiltered)
    outcome = cloneward.run(experiment, tmp_path, data_dir=data_dir, cache=data_dir / "cache", workers=1)
    assert outcome.failed == 0 and len(outcome.tables) == len(experiment.tables)


def test_the_field_thief_joins_a_grid_with_no_more_queries_than_images(ran, tmp_path):
    def run(budget):
        grid = (
            f'[grid]\ndata = "toy"\ntarget = "lenet5-fifth"\nattack = "field:effort=0.2"\nbudget = {budget}'
        )
        (tmp_path / "grid.toml").write_text(grid)
        return cloneward.run(tmp_path / "grid.toml", tmp_path / str(budget), **ran[1])

    (audit,) = run([50, 100]).audits.values()
    assert [(each.knowledge, each.queries) for each in audit.runs] == [
        ("field-images", 50),
        ("field-images", 100),
    ]
    with pytest.raises(cloneward.InputError, match="sends each image once"):
        run(5000)
