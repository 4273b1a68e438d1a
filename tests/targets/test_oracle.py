import pytest
import torch
from toy import CLASSES, SHAPE

from cloneward.attacks.treatments import with_filter
from cloneward.defenses import DEFENSES
from cloneward.defenses.hardened import Hardened
from cloneward.errors import BudgetError
from cloneward.randomness import generator
from cloneward.targets.oracle import Meter, MeteredOracle


def images(count):
    return torch.rand(count, *SHAPE, generator=generator(0))


def behind(target, choice):
    defense = DEFENSES.create(choice)
    return Hardened(target, defense, defense.build(target))


def test_refuses_a_batch_that_would_pass_the_budget_and_charges_nothing_for_it(target):
    oracle = MeteredOracle(target, 10, "probabilities", generator(0))
    oracle.query(images(7))
    with pytest.raises(BudgetError):
        oracle.query(images(4))
    assert oracle.used == 7
    assert oracle.query(images(3)).shape == (3, CLASSES)


def test_clips_and_cuts_the_gradient(target):
    wild = (images(5) * 6 - 3).requires_grad_()
    answers = MeteredOracle(target, 5, "probabilities", generator(0)).query(wild)
    assert torch.equal(answers, target(wild.detach().clamp(0, 1)))
    assert not answers.requires_grad


def test_label_mode_gives_the_top_class_and_no_scores(target):
    answers = MeteredOracle(target, 9, "label", generator(0)).query(images(9))
    assert torch.equal(answers, torch.eye(CLASSES)[target(images(9)).argmax(1)])


def test_samples_are_spread_over_the_budget(target):
    meter, sent = Meter(CLASSES, samples_kept=4), images(100)
    oracle = MeteredOracle(target, 100, "label", generator(0), meter)
    for batch in sent.split(7):
        oracle.query(batch)
    assert torch.equal(torch.stack(meter.samples), sent[::25])


def test_averaging_pays_for_each_repeat_and_shrinks_the_noise(target):
    noisy, sent = behind(target, "randp:strength=2"), images(200)
    mean = torch.stack([noisy(sent, generator(draw)) for draw in range(30)]).mean(0)
    metered = MeteredOracle(noisy, 801, "probabilities", generator(99))
    averaged = with_filter(metered, "average", None, 0)
    error = (averaged.query(sent) - mean).abs().mean()
    assert (metered.used, averaged.remaining) == (800, 0)
    assert error < 0.7 * (noisy(sent, generator(98)) - mean).abs().mean()


def test_flooring_leaves_no_zero_and_keeps_the_order(target):
    cut = behind(target, "top-k:k=2")
    metered = MeteredOracle(cut, 20, "probabilities", generator(0))
    answers = with_filter(metered, "floor", None, 0).query(images(20))
    assert (answers > 0).all() and torch.allclose(answers.sum(1), torch.ones(20))
    assert torch.equal(answers.topk(2).indices, cut(images(20)).topk(2).indices)
