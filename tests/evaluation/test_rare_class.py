"""A rare class fools no check and no verdict, and the owner's threshold decides."""

from pathlib import Path

import pytest
import torch
from reading import Page
from results import made_up_result, made_up_run, next_steps
from torch import nn

import cloneward
from cloneward.attacks import Attack
from cloneward.attacks.base import Step
from cloneward.data.images import Dataset, Images
from cloneward.evaluation.doubts import check_eval_set
from cloneward.evaluation.findings import Reading, findings
from cloneward.evaluation.recommendation import recommend
from cloneward.evaluation.result import Result, TargetResult
from cloneward.evaluation.scores import EvalSet, evaluation_images
from cloneward.randomness import generator
from cloneward.reporting.page import render_report
from cloneward.reporting.summary import summary
from cloneward.reporting.tables.defenses import shift_table
from cloneward.reporting.verdict import verdict


def lamps(count, rare=0.03, lit=0.8):
    """Grey images. Those of the rare class are bright."""
    labels = (torch.arange(count) < rare * count).long()
    noise = 0.1 * torch.rand(count, 1, 8, 8, generator=generator("lamps"))
    return Images(noise + torch.where(labels == 1, lit, 0.1)[:, None, None, None], labels)


def detector(slope=20.0, middle=0.5):
    linear = nn.Linear(64, 2).requires_grad_(False)
    linear.weight.copy_(torch.tensor([[0.0], [slope / 64]]))
    linear.bias.copy_(torch.tensor([0, -slope * middle]))
    return nn.Sequential(nn.Flatten(), linear).eval()


class Given(Attack):
    """Asks about bright images, and gives a clone that it has not learnt."""

    name = "given"
    slope: float = 20
    middle: float = 0.5

    def start(self, oracle, attacker):
        return None

    def run(self, state, oracle, attacker):
        answers = oracle.query(torch.full((oracle.budget, *oracle.shape), 0.45))
        yield Step(detector(self.slope, self.middle), 1, {"second": float(answers[:, 1].mean())})


def audit(attack, images, **options):
    usual = {"budget": 10, "workers": 1, "answers": "label", "pixel_range": (0, 1), "input_shape": (1, 8, 8)}
    return cloneward.audit(detector(), Dataset("lamps", None, images), attack=attack, **usual | options)


@pytest.fixture(params=["labelled", "unlabelled"])
def images(request):
    return lamps(1000) if request.param == "labelled" else lamps(1000).with_labels(None)


def test_a_clone_that_never_finds_the_rare_class_is_worthless(images):
    result = audit(Given(slope=0), images)
    (run,), (finding,) = result.runs, findings(result)
    assert (run.fidelity, run.balanced_fidelity, run.status) == (0.97, pytest.approx(0.5), "inconclusive")
    assert (finding.ratio, finding.no_query, finding.gain) == pytest.approx((0.5, 0.5, 0))
    assert "target-near-chance" not in [check.id for check in result.checks]
    assert verdict(result).tone != "high"


def test_a_clone_that_ranks_as_the_model_does_is_a_copy_whatever_its_scale(images):
    with pytest.raises(cloneward.LimitError, match="balanced") as raised:
        audit(Given(slope=1, middle=3), images, fail_above=0.9)
    result = raised.value.result
    assert findings(result)[0].ratio == pytest.approx(1) and result.runs[0].threshold < 0.1
    for text in (" ".join(summary(result)), Page(render_report(result)).text):
        assert "each class counts equally" in text and "30 images of the rarest class" in text


def test_the_owners_threshold_decides_the_labels_and_is_repeated(tmp_path):
    dim = lamps(1000, lit=0.4)  # these score about 0.27
    assert "target-near-chance" in [check.id for check in audit(Given(), dim).checks]
    result = audit(Given(), dim, threshold=0.1, out=tmp_path)
    assert Result.read(tmp_path / "result.json").model.threshold == 0.1
    assert result.targets[0].class_accuracy == [1, 1] and result.runs[0].fidelity == 1
    assert result.runs[0].answered_classes == [0, 10] and result.runs[0].trace[0]["second"] == 1
    commands = [command for step in next_steps(result) for command in step.commands]
    assert commands and all("threshold=0.1" in command for command in commands if "data=" in command)
    with pytest.raises(cloneward.InputError, match="threshold"):
        audit(Given(), dim, threshold=0.2, out=tmp_path)


def test_a_clone_is_never_scored_below_what_the_owners_threshold_gives_it():
    images = lamps(1000, lit=0.4)
    images.pixels[30:90] += 0.35  # the clone ranks these common images above the rare ones
    eval_set = EvalSet(images, images.labels, threshold=0.1)
    predicted, threshold = eval_set.decisions(detector())
    assert threshold == 0.1 and eval_set.scores(predicted)["balanced_fidelity"] == pytest.approx(
        (1 + 910 / 970) / 2
    )


def test_keeping_the_top_label_heeds_the_threshold():
    result = audit(Given(), lamps(100), threshold=0.1, answers="probabilities", treatment="top-label")
    assert result.runs[0].trace[0]["second"] == 1


@pytest.mark.parametrize(("false_alarms", "found", "near"), [(100, 29, False), (0, 0, True), (0, 3, True)])
def test_a_detector_is_judged_by_what_it_finds(false_alarms, found, near):
    answers = torch.zeros(1000, dtype=torch.long)
    answers[:found], answers[30 : 30 + false_alarms] = 1, 1
    raised = [check.id for check in check_eval_set(EvalSet(lamps(1000), answers), 2)]
    assert ("target-near-chance" in raised) == near


def test_the_sample_holds_the_rare_class_and_is_otherwise_as_before():
    sample = evaluation_images(lamps(5000, rare=0.001), 200)
    assert sample.labels.bincount().tolist() == [195, 5] and sample[:40].labels.any()
    even = lamps(500, rare=0.4)
    assert evaluation_images(even, 100).digest() == even.sample(100, generator("evaluation")).digest()


def test_a_defense_that_loses_the_rare_class_is_not_recommended():
    runs = [made_up_run(balanced_accuracy=0.9, curve=[])]
    runs.append(made_up_run(balanced_accuracy=0.5, curve=[], defense="blunt"))
    targets = [
        TargetResult(accuracy=0.95, balanced_accuracy=0.95),
        TargetResult(defense="blunt", accuracy=0.97, balanced_accuracy=0.6, within_limit=False),
    ]
    result = made_up_result(runs, targets=targets)
    data = result.data.model_copy(update={"class_sizes": [1940, 60]})
    assert recommend(Reading(result.model_copy(update={"data": data}))).defense is None


def test_a_stored_result_goes_by_its_plain_scores():
    result = Result.read(Path(__file__).parents[1] / "fixtures" / "result-1.json")
    assert not result.data.balanced
    assert max(finding.score for finding in findings(result)) == max(run.accuracy for run in result.runs)


def test_a_shift_that_the_model_cannot_bear_shows_no_cost():
    scores = {"accuracy": 0.9, "class_accuracy": [0.9, 0.9], "shifted_accuracy": {"blur": 0.52, "jpeg": 0.8}}
    targets = [TargetResult(**scores), TargetResult(defense="decoy", **scores)]
    table = shift_table(targets, balanced=False)
    assert (
        [row[0] for row in table.rows] == ["jpeg"] and "near guessing" in table.note and "blur" in table.note
    )
