import pytest
import torch
from scipy.stats import binomtest
from toy import CLASSES, SHAPE, toy_images

from cloneward.attacks import ATTACKS
from cloneward.defenses import DEFENSES
from cloneward.defenses.hardened import Hardened
from cloneward.evaluation.doubts import check_eval_set, check_runs
from cloneward.evaluation.measures import gradient_errors, sign_flips
from cloneward.evaluation.result import Rate
from cloneward.evaluation.runs import RunSpec
from cloneward.evaluation.scores import EvalSet, by_class
from cloneward.models.zoo import build_network
from cloneward.randomness import generator


def finished(name, curve, answered):
    points = [{"queries": queries, "accuracy": score, "fidelity": score} for queries, score in curve.items()]
    run = RunSpec(ATTACKS.create(name), "none", "label", "none", "compact", 1000, 0, "toy")
    score = curve[1000]
    return run.result(
        queries=1000,
        seconds=1,
        status="ok",
        accuracy=score,
        fidelity=score,
        curve=points,
        answered_classes=answered,
    )


@pytest.mark.parametrize(("count", "total"), [(0, 50), (3, 1000), (20, 20)])
def test_the_interval_is_wilsons(count, total):
    rate, expected = Rate.of(count, total), binomtest(count, total).proportion_ci(method="wilson")
    assert (rate.low, rate.high) == pytest.approx(tuple(expected), abs=1e-4)


def test_a_class_with_no_images_has_no_score():
    assert by_class(torch.tensor([0, 2, 2]), torch.tensor([0, 0, 2]), 3) == [0.5, None, 1.0]


def test_only_the_strongest_run_raises_doubts_about_its_curve_and_classes():
    weak = finished("noise", {500: 0.3, 1000: 0.5}, [1000, 0])
    level, rising = (finished("procedural", {500: early, 1000: 0.9}, [600, 400]) for early in (0.89, 0.7))
    assert [check.id for check in check_runs([weak, level], ["cat", "dog"])] == []
    assert [check.id for check in check_runs([weak, rising], ["cat", "dog"])] == ["curve-still-rising"]
    unseen, _ = check_runs([weak], ["cat", "dog"])
    assert unseen.id == "classes-never-seen" and "dog" in unseen.message


@pytest.mark.parametrize(("wrong", "ids"), [(100, []), (650, ["target-near-chance"])])
def test_a_model_near_chance_is_called_out(wrong, ids):
    images = toy_images(1000, 0)
    predicted = torch.cat([(images.labels[:wrong] + 1) % CLASSES, images.labels[wrong:]])
    assert [check.id for check in check_eval_set(EvalSet(images, predicted), CLASSES)] == ids


def test_gradient_bias_and_noise_are_told_apart(target):
    clone, images = build_network("lenet5-fifth", SHAPE, CLASSES, generator(1)), toy_images(32, 0).floats()
    honest = target(images)
    push = 0.2 * (honest.roll(1, 1) - honest)
    biased = gradient_errors(clone, images, honest, [honest + push] * 4)
    noisy = gradient_errors(clone, images, honest, [honest + push, honest - push] * 2)
    assert biased["gradient_bias"] > 0.05 and biased["gradient_noise"] == pytest.approx(0, abs=1e-4)
    assert noisy["gradient_noise"] > 0.05 and noisy["gradient_bias"] == 0


def test_signs_flip_only_behind_a_defense(target):
    defense = DEFENSES.create("meco:strength=0.3,epochs=0")
    noisy, images = Hardened(target, defense, defense.build(target)), toy_images(64, 0).floats()
    attack = ATTACKS.create("zsdb3kd")
    assert sign_flips(attack, target, target, images, generator(0)) == 0
    assert sign_flips(attack, target, noisy, images, generator(0)) > 0.1
