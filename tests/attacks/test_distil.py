"""The shared loop, and the three plain attacks on it: noise, knockoff and augment."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toy import accuracy, steal

from cloneward.attacks import ATTACKS, Attacker
from cloneward.attacks.distil import batches, plan_rounds, row_weights
from cloneward.attacks.small_images import Augment, Noise
from cloneward.attacks.with_images.knockoff import Knockoff
from cloneward.data.images import Images
from cloneward.errors import InputError
from cloneward.randomness import generator
from cloneward.targets.oracle import MeteredOracle

pytestmark = pytest.mark.slow


def oracle_for(target, budget):
    return MeteredOracle(target, budget, "probabilities", generator(0))


def finish(attack, target, budget, images=None):
    oracle, attacker = oracle_for(target, budget), Attacker(generator(0), "lenet5-fifth", images)
    state = attack.start(oracle, attacker)
    list(attack.run(state, oracle, attacker))
    return state


def distinct(images):
    return len(images.flatten(1).unique(dim=0))


@given(st.integers(1, 10**7), st.integers(1, 10**6))
def test_rounds_rise_to_the_budget_in_bounded_strides(budget, steps):
    rounds = plan_rounds(budget, steps)
    strides = torch.tensor([0, *(goal.queries for goal in rounds)]).diff()
    assert rounds[-1] == (budget, steps) and rounds[0].queries <= 300 and rounds[0].steps > 0
    assert strides.min() > 0 and strides.max() <= 50_000


def test_training_grows_at_most_linearly_and_with_effort(target):
    steps = [Noise().plan(oracle_for(target, 10**power))[-1].steps for power in range(8)]
    assert all(fewer < more <= 10 * fewer for fewer, more in pairwise(steps))
    assert Noise(effort=3).plan(oracle_for(target, 10**4))[-1].steps == pytest.approx(3 * steps[4], abs=3)


def test_batches_give_each_row_its_share():
    rows = torch.stack(list(batches(torch.tensor([0.0, 1, 0, 3, 0]), 5, 8, generator(0))))
    assert rows.shape == (5, 8) and torch.bincount(rows.flatten(), minlength=5).tolist() == [0, 10, 0, 30, 0]


def test_rare_classes_weigh_more(target, dataset):
    state = finish(Knockoff(effort=0.01), target, 11, dataset.train[torch.tensor([1, *range(0, 40, 4)])])
    weights, rare = row_weights(state.replay.answers), state.replay.answers.argmax(1) == 1
    assert weights[rare] > 2 * weights[~rare].max()


def test_each_kept_answer_belongs_to_the_kept_image(target):
    images, answers = finish(Noise(effort=0.01), target, 50).replay[:]
    assert target(images).allclose(answers, atol=1e-6)


def test_noise_teaches_something(target, dataset):
    assert accuracy(steal(Noise(), target, 1000)[-1].clone, dataset.test) > 0.5


@pytest.mark.parametrize("choice", ["knockoff", "knockoff:preset=paper,batch_size=16,effort=0.8"])
def test_knockoff_clones_from_an_unlabelled_pool(target, dataset, choice):
    steps = steal(ATTACKS.create(choice), target, 100, images=Images(dataset.train.pixels))
    assert accuracy(steps[-1].clone, dataset.test) > 0.9


@pytest.mark.parametrize(("reuse", "expected"), [("warp", 50), ("repeat", 20)])
def test_knockoff_sends_the_whole_pool_before_it_reuses_any(target, dataset, reuse, expected):
    pool = dataset.train[:20]
    sent, _ = finish(Knockoff(reuse=reuse, effort=0.01), target, 50, pool).replay[:]
    assert distinct(sent[:20]) == distinct(torch.cat([sent[:20], pool.floats()])) == 20
    assert distinct(sent) == expected


def test_augment_sends_its_images_and_then_new_ones(target, dataset):
    known = Images(dataset.train.pixels[:4])
    state = finish(Augment(effort=0.4), target, 200, known)
    sent, _ = state.replay[:]
    assert distinct(torch.cat([sent[:4], known.floats()])) == 4 and distinct(sent) == 200
    assert accuracy(state.student.clone, dataset.test) > 0.9


def test_mixing_brings_in_other_images():
    black, white = torch.zeros(200, 1, 8, 8), Images(torch.ones(1, 1, 8, 8))
    mixed = Augment(mixed=0.5, generated=0).mix(black, white, generator(0))
    assert 60 < (mixed.amax((1, 2, 3)) > 0).sum() < 130


def test_labelled_images_teach_without_queries(target, dataset):
    oracle, attacker = oracle_for(target, 10), Attacker(generator(0), "lenet5-fifth", dataset.train[:12])
    assert accuracy(Augment(effort=0.3).without_queries(oracle, attacker), dataset.test) > 0.9
    assert oracle.used == 0


def test_missing_images_and_labels_are_named(target, dataset):
    with pytest.raises(InputError, match="--pool"):
        steal(Knockoff(), target, 10)
    unlabelled = Attacker(generator(0), images=Images(dataset.train.pixels))
    with pytest.raises(InputError, match="labels"):
        Augment().without_queries(oracle_for(target, 10), unlabelled)
