"""The verdict, the advice, the dry run and --fail-above agree, and a weak audit never passes."""

import re
from pathlib import Path

import pytest
import torch
from results import full_result, head_run, made_up_result, made_up_run, next_steps, obstacles, photo_result

import cloneward
from cloneward.data.images import Dataset, Images
from cloneward.defenses import DEFENSES
from cloneward.defenses.hardened import Hardened
from cloneward.errors import IncompleteError, LimitError
from cloneward.evaluation.doubts import DIVERGED, OF_CHECKS, doubts
from cloneward.evaluation.findings import Reading
from cloneward.evaluation.result import Check, Invocation, Point, TargetResult
from cloneward.evaluation.verdict import enforce_limit
from cloneward.reporting.page import render_report
from cloneward.reporting.summary import plan_summary, summary
from cloneward.reporting.verdict import verdict

BLOCKING = {
    *("target-near-chance", "class-order", "preprocessing-ambiguous", "answers-depend-on-batch"),
    *("answers-at-random", "multi-label", "output-scale-unknown", "answers-not-rechecked"),
    *("backbones-missing", "no-pretrained-thief", "defense-saw-pool", "answers-dropped"),
    *("run-failed", "measure-failed", "of-a-later-version"),
}
DECOY = TargetResult(defense="decoy", accuracy=0.9)
POOR = made_up_run(score=0.55)


def with_data(result, **changes):
    return result.model_copy(update={"data": result.data.model_copy(update=changes)})


def given(result, **options):
    return result.model_copy(update={"invocation": Invocation(options=options)})


def limited(result, limit=0.8):
    return result.model_copy(update={"settings": result.settings | {"fail_above": limit}})


def checked(name):
    return made_up_result([POOR], checks=[Check(id=name, message="Something is amiss.")])


NO_TRAINING_SPLIT = with_data(made_up_result([POOR]), training_images=0)
PEAKED = made_up_run(score=0.55, curve=[Point(queries=5000, accuracy=0.85, fidelity=0.9)])


@pytest.mark.parametrize(
    "result",
    [
        made_up_result([POOR]),
        checked("curve-still-rising"),
        made_up_result([made_up_run(score=0.66)]),
        with_data(made_up_result([POOR]), copied_share=0.02, held_out=False),
        given(NO_TRAINING_SPLIT, known_images=0),
        given(NO_TRAINING_SPLIT, attack=["procedural"]),
        photo_result([head_run("collage", 0.5)]),
        made_up_result([POOR, made_up_run("noise", 0.5, status="inconclusive")]),
        made_up_result([made_up_run(), made_up_run(score=0.5, defense="decoy")], DECOY),
    ],
)
def test_a_sound_audit_passes(result):
    enforce_limit(limited(result))
    assert verdict(limited(result)).tone != "unknown" and verdict(result).tone != "unknown"


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        (made_up_result([]), "No attack ran"),
        (made_up_result([POOR, made_up_run("noise", None)]), "1 of 2 runs failed"),
        (made_up_result([POOR, made_up_run("mega", 0, status="inconclusive", reason=DIVERGED)]), "diverged"),
        (made_up_result([made_up_run(score=0.5, status="inconclusive")]), "No attack with no data worked"),
        (made_up_result([made_up_run(score=0.55, queries=300)]), "budget unspent"),
        (made_up_result([PEAKED]), "above the limit on the way"),
        (made_up_result([made_up_run(score=0.71)]), "within sampling error"),
        (with_data(made_up_result([made_up_run(score=0.2)]), evaluation_images=10), "too few"),
        (made_up_result([made_up_run(score=0.45)], accuracy=0.48), "near chance"),
        (checked("class-order"), "class-order"),
        (checked("preprocessing-ambiguous"), "preprocessing-ambiguous"),
        (checked("answers-at-random"), "answers-at-random"),
        (checked("answers-dropped"), "answers-dropped"),
        (checked("measure-failed"), "measure-failed"),
        (with_data(made_up_result([POOR]), copied_share=0.3), "copies of training images"),
        (with_data(made_up_result([POOR]), copied_share=1), "copies of training images"),
        (with_data(made_up_result([made_up_run(score=0.66)]), held_out=False), "no test split"),
        (NO_TRAINING_SPLIT, "thief with a few real images"),
        (photo_result([head_run(score=0.5)]), "unrelated photos"),
        (checked("no-pretrained-thief"), "public weights"),
        (
            made_up_result([made_up_run(score=0.5, defense="d")], TargetResult(defense="d", accuracy=0.55)),
            "the model itself has lost",
        ),
        (
            made_up_result(
                [made_up_run(score=0.5, status="inconclusive"), made_up_run(score=0.5, defense="decoy")],
                DECOY,
            ),
            "No attack with no data worked",
        ),
    ],
)
def test_a_weak_audit_does_not_pass_and_says_why(result, reason):
    result = limited(result)
    with pytest.raises(IncompleteError, match=f"inconclusive.*{reason}"):
        enforce_limit(result)
    opening, advice = verdict(result), " ".join(step.text for step in next_steps(result))
    assert opening.tone == "unknown"
    assert obstacles(result)[0].reason in opening.doubts and obstacles(result)[0].fix in advice


@pytest.mark.parametrize("name", [*OF_CHECKS, "of-a-later-version"])
def test_every_check_means_the_same_to_all_who_read_it(name):
    result, blocks = limited(checked(name)), name in BLOCKING
    (doubt,) = (doubt for doubt in doubts(Reading(result)) if doubt.id == name)
    assert doubt.reason in verdict(result).doubts
    assert (verdict(result).tone == "unknown") == blocks

    plan = {"planned_runs": 1, "planned_queries": 1, "planned_seconds": 1, "remote": False}
    planned = result.model_copy(update={"runs": [], "settings": plan | {"attack": [], "backbone": []}})
    assert any("could not pass" in line for line in plan_summary(planned)) == blocks

    if blocks:
        assert any(doubt.fix in step.text for step in next_steps(result))
        with pytest.raises(IncompleteError, match=name):
            enforce_limit(result)
    else:
        enforce_limit(result)
    assert not re.search(r"\bsafe(?!tensors)", " ".join(summary(result)), re.IGNORECASE)


def test_the_manual_lists_the_checks_that_block_a_pass_first():
    page = (Path(__file__).parents[2] / "docs/report.md").read_text()
    table = next(part for part in page.split("\n\n") if "| `target-near-chance` |" in part)
    assert {name for name in OF_CHECKS if f"`{name}`" in table} == BLOCKING & OF_CHECKS.keys()
    assert all(f"`{name}`" in page for name in OF_CHECKS)


def test_no_report_says_safe():
    assert not re.search(r"\bsafe(?!tensors)", render_report(full_result(["decoy"])), re.IGNORECASE)


@pytest.mark.parametrize(("score", "passes"), [(0.55, True), (0.795, False)])
def test_a_few_copied_test_images_matter_only_near_the_limit(score, passes):
    result = made_up_result([made_up_run(score=score)], checks=[Check(id="train-test-overlap", message="")])
    result = limited(with_data(result, copied_share=0.02, evaluation_images=100_000), 0.9)
    assert [doubt.id for doubt in obstacles(result)] == ([] if passes else ["train-test-overlap"])
    assert "inconclusive" not in verdict(result).headline or not passes
    assert any("copies" in reason for reason in verdict(result).doubts)


def test_a_comparison_passes_by_one_sound_defense():
    collapsed = made_up_run(score=0.5, defense="meco", status="inconclusive")
    runs = [made_up_run(), made_up_run(score=0.5, defense="decoy"), collapsed]
    meco = TargetResult(defense="meco", accuracy=0.9)
    enforce_limit(limited(made_up_result(runs, DECOY, meco)))
    with pytest.raises(IncompleteError, match="Against meco"):
        enforce_limit(limited(made_up_result(runs, DECOY.model_copy(update={"within_limit": False}), meco)))


def test_a_dry_run_raises_the_checks_that_need_no_score():
    photos = Images(torch.zeros(8, 3, 96, 96, dtype=torch.uint8), torch.arange(8) % 2)
    model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 3))
    stated = {"input_shape": (3, 96, 96), "pixel_range": (0, 1), "clone": "lenet5-fifth"}
    planned = cloneward.audit(model, Dataset("photos", None, photos), attack="mega", dry_run=True, **stated)
    expected = {"no-pretrained-thief", "few-evaluation-images", "classes-not-evaluated"}
    assert expected <= {check.id for check in planned.checks}
    assert "no-pretrained-thief" in [doubt.id for doubt in obstacles(planned)]


def test_a_dry_run_knows_a_gate_that_only_counts_and_a_missing_thief(target, dataset):
    defense = DEFENSES.create("decoy:mode=count")
    hardened = Hardened(target, defense, defense.build(target))
    planned = cloneward.audit(hardened, Dataset("toy", None, dataset.test), dry_run=True)
    assert "--known-images 0" in " ".join(plan_summary(planned))
    for each in (planned, cloneward.compare(target, dataset, defense=defense, dry_run=True)):
        assert "defense-only-counts" in [check.id for check in each.checks]


def test_a_thief_whom_the_answers_mislead_keeps_its_clone_from_before():
    run = made_up_run("augment", 0.5, defense="decoy", no_query_accuracy=0.81)
    with pytest.raises(LimitError, match=r"0\.900"):
        enforce_limit(limited(made_up_result([run], DECOY)))
