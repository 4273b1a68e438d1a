"""Solving for the width of a tie."""

import pytest
import torch
from tie_traffic import photos

from cloneward.data.images import Images
from cloneward.decisions import balanced_accuracy, decide
from cloneward.hardening.ties import solve_ties
from cloneward.randomness import generator
from cloneward.verification.ties import answers_needed
from cloneward_runtime.outputs import Outputs
from cloneward_runtime.ties import tilted

PIXELS = torch.from_numpy(photos(1500, side=16).copy())


def model(count, classes, sureness, offset=0.0):
    """Its answers and the true labels. With a sureness of 1 it is calibrated."""
    rng = generator(count)
    logits = 6 * torch.randn(count, classes, generator=rng) - offset * torch.arange(classes)
    return (sureness * logits).softmax(1), torch.multinomial(logits.softmax(1), 1, generator=rng)[:, 0]


def solved(answers, labels, threshold=None, validation_drop=0.0, pixels=PIXELS):
    return solve_ties(
        Outputs.of(answers.numpy()), Images(pixels, labels), threshold, b"", 0.5, validation_drop
    )


@pytest.mark.parametrize(
    ("shape", "threshold"), [((10, 1), None), ((10, 4), None), ((10, 0.3), None), ((2, 1, 12.0), 0.1)]
)
def test_the_stated_share_and_cost_hold_on_new_images(shape, threshold):
    tries = [solved(*model(count, *shape), threshold, pixels=PIXELS[:count]) for count in range(1496, 1501)]
    ties = sorted(tries, key=lambda each: each.width)[2]
    answers, labels = model(1_000_000 // shape[0], *shape)
    before = decide(answers, threshold)
    after, rows = before.clone(), ties.tied(answers.numpy())
    after[rows] = torch.from_numpy(tilted(answers[rows].numpy(), threshold)).topk(2).indices[:, 1]
    lost = float((before == labels).float().mean() - (after == labels).float().mean())
    lost = max(lost, balanced_accuracy(before, labels) - balanced_accuracy(after, labels))
    assert len(rows) / len(labels) == pytest.approx(ties.share, rel=0.35, abs=0.005)
    assert 0.2 < ties.drop <= 0.4 and 0.15 < 100 * lost / 2 < 0.55


@pytest.mark.parametrize("threshold", [None, 0.1])
def test_a_decision_for_a_rare_class_is_never_a_tie(threshold):
    ties, (answers, _) = solved(*model(1500, 2, 1, 12.0), threshold), model(20_000, 2, 1, 12.0)
    decided = decide(answers[ties.tied(answers.numpy())], threshold)
    assert len(decided) > 100 and not decided.any()


def test_ties_get_only_what_the_defense_leaves():
    answers, labels = model(1500, 10, 1)
    assert solved(answers, labels, validation_drop=0.8).drop <= 0.1
    assert solved(answers, labels, validation_drop=1) is None


def test_without_labels_half_of_the_ties_count_as_lost():
    assert 100 * solved(model(1500, 10, 1)[0], None).share / 2 <= 0.4


def test_a_model_that_gives_only_labels_has_no_ties():
    answers, labels = model(1500, 10, 1)
    assert solved(torch.eye(10)[answers.argmax(1)], labels) is None


def test_a_model_that_is_sure_of_every_test_image_gets_narrow_ties_and_no_promise():
    labels = torch.arange(1500) % 10
    ties = solved((20 * torch.eye(10)[labels]).softmax(1), labels)
    assert 0 < ties.width < 2 and answers_needed(ties) is None


def test_a_third_of_images_that_look_alike_are_not_taken_for_copies():
    answers, labels = model(1500, 10, 1)
    pixels = PIXELS.clone()
    pixels[::3] = (0.85 * PIXELS[:1] + 0.15 * PIXELS[::3]).byte()
    assert solved(answers, labels, pixels=pixels).share == solved(answers, labels).share


def test_before_a_fixed_camera_only_much_closer_images_are_copies():
    answers, labels = model(1500, 10, 1)
    fixed = solved(answers, labels, pixels=(0.85 * PIXELS[:1] + 0.15 * PIXELS).byte())
    assert fixed.near > 0.98 and fixed.share == solved(answers, labels).share
