import json
import subprocess
import sys
from pathlib import Path

import pytest
from results import head_run, made_up_result, made_up_run, obstacles, photo_result

from cloneward.evaluation.doubts import doubts
from cloneward.evaluation.findings import Reading, findings
from cloneward.evaluation.recommendation import recommend
from cloneward.evaluation.result import Check, Point, Result, TargetResult
from cloneward.evaluation.wording import format_ratio


def queries_needed(group, share):
    return group.queries_to_hold(share * 0.9)


def test_repeats_are_grouped_and_a_failed_one_is_no_low_score():
    runs = [made_up_run(score=score, seed=seed) for seed, score in enumerate([0.8, 0.6, None])]
    (group,) = Reading(made_up_result(runs)).groups
    assert (group.score, group.spread, group.ratio) == pytest.approx((0.7, 0.02**0.5, 0.7 / 0.9))
    assert group.queries == 10_000


@pytest.mark.parametrize(
    "change",
    [
        {"variant": "procedural:rounds=2"},
        {"defense": "round"},
        {"answers": "label"},
        {"treatment": "average"},
        {"clone": "lenet5"},
        {"budget": 20_000},
        {"prior": "pretrained"},
        {"backbones": ["timm:resnet18"]},
    ],
)
def test_runs_that_differ_in_more_than_the_seed_stay_apart(change):
    assert len(Reading(made_up_result([made_up_run(), made_up_run(**change)])).groups) == 2


def test_each_kind_of_attacker_gets_its_worst_case():
    runs = [
        made_up_run("augment", 0.855, answers="label"),
        made_up_run("noise", 0.3),
        made_up_run("procedural", 0.882),
        made_up_run("procedural", 0.09, defense="decoy"),
        made_up_run("procedural", 0.18, defense="decoy", treatment="top-label"),
        made_up_run("decoy-aware", 0.36, defense="decoy", defense_aware=True),
    ]
    result = made_up_result(runs, TargetResult(defense="decoy", accuracy=0.5))
    assert [finding.sentence for finding in findings(result)] == [
        "With no data and 10,000 queries, a clone reaches 98% of your model's accuracy.",
        "With 100 real images and 10,000 label-only queries, a clone reaches 95% of your model's accuracy.",
        "Against decoy, with no data and 10,000 queries, a clone reaches 40% of your model's accuracy.",
    ]


def test_unlabelled_data_is_scored_by_fidelity():
    result = made_up_result([made_up_run(score=0.75, labelled=False)], accuracy=None)
    assert findings(result)[0].sentence.endswith("a clone agrees with your model on 75% of the images.")
    assert findings(result)[0].ratio == 0.75


def test_a_collapsed_run_is_inconclusive_but_still_a_lower_bound():
    result = made_up_result([made_up_run(score=0.45, status="inconclusive")])
    (finding,) = findings(result)
    assert "inconclusive" in finding.sentence and "50%" in finding.sentence
    assert finding.ratio == 0.5
    assert obstacles(result)


@pytest.mark.parametrize(
    "result", [made_up_result([made_up_run(score=None)]), made_up_result([made_up_run()], accuracy=0.0)]
)
def test_no_ratio_without_a_score_to_divide(result):
    (finding,) = findings(result)
    assert finding.ratio is None and finding.forecast is None
    assert "inconclusive" in finding.sentence and "%" not in finding.sentence


@pytest.mark.parametrize(
    "result",
    [
        made_up_result([]),
        made_up_result([made_up_run("noise", 0.3), made_up_run("procedural", None)]),
        made_up_result([made_up_run()], checks=[Check(id="target-near-chance", message="")]),
    ],
)
def test_a_limit_cannot_be_passed_by_an_audit_that_went_wrong(result):
    assert obstacles(result)


def forecast(*scores, **changes):
    curve = [Point(queries=1250 * 2**at, accuracy=score, fidelity=score) for at, score in enumerate(scores)]
    return findings(photo_result([head_run(score=scores[-1], curve=curve, **changes)]))[0].forecast


def test_the_forecast_follows_the_curve_and_stays_under_the_model():
    flat, slow, steep = (
        forecast(0.55, 0.55, 0.55, 0.55),
        forecast(0.52, 0.53, 0.54, 0.55),
        forecast(0.2, 0.3, 0.4, 0.55),
    )
    assert flat.score == pytest.approx(0.55) and flat.score < slow.score < steep.score
    # Half of the lead is even odds, and those grow with the root of the queries at most.
    assert steep.score == pytest.approx(0.2 + 0.7 * 10**0.5 / (1 + 10**0.5))
    assert flat.low < 0.55 and steep.score < steep.high < 0.9 and str(steep) == "73% (53 to 86)"
    assert forecast(0.8, 0.9, 0.92, 0.93).score == pytest.approx(0.93, abs=0.002)


def test_the_range_lets_a_clone_of_real_images_beat_the_model():
    foreign, real = (forecast(0.8, 0.85, 0.87, 0.88, knowledge=kind) for kind in ("no-data", "field-images"))
    assert real.score == foreign.score and real.high > foreign.high + 0.02


def test_there_is_no_forecast_from_one_point_or_a_collapse():
    assert findings(photo_result([head_run(curve=[])]))[0].forecast is None
    assert forecast(0.2, 0.2, 0.2, 0.2, status="inconclusive") is None


def test_a_near_miss_is_not_rounded_to_all():
    assert [format_ratio(x) for x in (0.984, 0.996, 0.99999, 1, 1.02)] == [
        "98%",
        "99.6%",
        "99.9%",
        "100%",
        "102%",
    ]


def test_queries_needed_are_counts_that_were_scored():
    (group,) = Reading(made_up_result([made_up_run(score=0.81)])).groups
    assert [queries_needed(group, share) for share in (0.8, 0.9, 0.95)] == [2500, 10_000, None]


def test_a_lucky_crossing_is_not_the_queries_needed():
    scores = {100: 0.4, 200: 0.85, 400: 0.6, 800: 0.75, 1600: 0.78}
    curve = [Point(queries=queries, accuracy=score, fidelity=score) for queries, score in scores.items()]
    result = photo_result([head_run(score=0.79, curve=curve)])
    assert [queries_needed(Reading(result).groups[0], share) for share in (0.8, 0.9)] == [800, None]
    assert findings(result)[0].queries_needed == 800


def test_a_point_on_a_small_sample_must_clear_the_share_by_its_error():
    scores = {100: 0.74, 200: 0.76, 400: 0.8}  # on 200 of the images, so each may be 6 points off
    curve = [Point(queries=queries, accuracy=score, fidelity=score) for queries, score in scores.items()]
    network, head = (photo_result([run(score=0.81, curve=curve)]) for run in (made_up_run, head_run))
    assert [queries_needed(Reading(result).groups[0], 0.8) for result in (network, head)] == [400, 100]


def test_a_gain_within_sampling_error_has_no_queries_needed():
    runs = [head_run("remix", 0.84, no_query_accuracy=0.8)]
    assert findings(photo_result(runs, test_images=200))[0].queries_needed is None
    assert findings(photo_result(runs, test_images=2000))[0].queries_needed == 10_000


def test_the_no_query_figure_is_the_thiefs_best_or_else_guessing():
    runs = [
        head_run(score=0.7),
        made_up_run("augment", 0.86, no_query_accuracy=0.5),
        head_run("remix", 0.85, no_query_accuracy=0.78, answers="label"),
        head_run("remix", 0.85, no_query_accuracy=0.82, answers="label", seed=1),
    ]
    found = findings(photo_result(runs))
    assert [finding.no_query for finding in found] == pytest.approx([0.2, 0.8, 0.8])
    assert [finding.gain for finding in found] == pytest.approx([0.5, 0.06, 0.05])
    assert findings(photo_result(runs, guessing=None))[0].no_query == 1 / 6


def test_an_older_result_shows_its_pretrained_clone(tmp_path):
    note = "The clone starts from resnet18.pt, so every attacker also has what those weights learnt."
    stored = made_up_result([made_up_run(clone="resnet18.pt"), made_up_run()], notes=[note]).model_dump()
    for run in stored["runs"]:
        del run["prior"]
    (tmp_path / "result.json").write_text(json.dumps(stored))
    assert [run.prior for run in Result.read(tmp_path / "result.json").runs] == ["pretrained", "scratch"]


def test_seeds_scored_at_different_counts_share_one_curve():
    def run(seed, *points):
        curve = [Point(queries=queries, accuracy=score, fidelity=score) for queries, score in points]
        return made_up_run(score=0.8, seed=seed, curve=curve)

    (group,) = Reading(made_up_result([run(0, (2000, 0.4)), run(1, (1000, 0.1), (3000, 0.3))])).groups
    assert [point[:2] for point in group.curve] == [(2000, pytest.approx(0.3)), (10_000, 0.8)]


def comparison(*extra_runs, **defenses):
    """Each defense is (honest accuracy, its best clone's)."""
    runs = [made_up_run(score=clone, defense=name) for name, (_, clone) in defenses.items()]
    targets = [
        TargetResult(defense=name, accuracy=honest, within_limit=honest > 0.895)
        for name, (honest, _) in defenses.items()
    ]
    return made_up_result([made_up_run(), *runs, *extra_runs], *targets)


def test_the_strongest_affordable_defense_is_recommended():
    advice = recommend(Reading(comparison(mild=(0.9, 0.6), good=(0.897, 0.27), dear=(0.8, 0.1))))
    assert advice.defense == "good"
    assert "from 90% to 30%" in advice.sentence and "0.30 points" in advice.sentence
    assert "Stronger, but over the accuracy limit: dear." in advice.caveats


def test_a_recommendation_says_what_it_rests_on():
    found = [doubt.id for doubt in doubts(Reading(comparison(good=(0.897, 0.27))))]
    assert {"thief-not-tried", "no-adaptive-thief", "one-seed"} <= set(found)


def test_a_defense_is_judged_by_its_best_attacker_without_real_images():
    adapted = made_up_run(score=0.8, defense="brittle", treatment="top-label")
    best_with_real_images = made_up_run("augment", 0.882, defense="steady")
    advice = recommend(
        Reading(comparison(adapted, best_with_real_images, brittle=(0.9, 0.1), steady=(0.9, 0.5)))
    )
    assert advice.defense == "steady"


def test_a_defense_does_not_win_because_its_attacker_crashed():
    weak = made_up_run("noise", 0.1, defense="lucky")
    advice = recommend(Reading(comparison(weak, lucky=(0.9, None), steady=(0.9, 0.5))))
    assert advice.defense == "steady"
    assert any("Not judged" in text and "lucky" in text for text in advice.caveats)


def test_a_small_gain_is_not_sold_as_protection():
    assert "does not stop it" in recommend(Reading(comparison(slight=(0.9, 0.75)))).caveats[0]


def test_nothing_is_recommended_if_nothing_helps():
    assert recommend(Reading(comparison(idle=(0.9, 0.8)))).defense is None


def test_only_a_comparison_recommends():
    hardened = made_up_result([made_up_run(defense="decoy")], TargetResult(defense="decoy", accuracy=0.9))
    assert (
        recommend(Reading(hardened)) is None and recommend(Reading(made_up_result([made_up_run()]))) is None
    )


def test_reading_a_result_needs_no_torch():
    code = "import sys, cloneward; r = cloneward.Result.read(sys.argv[1]); r.findings, r.verdict, repr(r)"
    code += "; sys.exit('torch' in sys.modules)"
    stored = Path(__file__).parents[1] / "fixtures/result-1.json"
    assert subprocess.run([sys.executable, "-c", code, stored]).returncode == 0
