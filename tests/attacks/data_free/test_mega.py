import torch
from toy import CLASSES, accuracy

from cloneward.attacks import Attacker
from cloneward.attacks.common.class_balance import BalancedSet, even_batches
from cloneward.attacks.common.losses import confidence_loss
from cloneward.attacks.data_free.mega import Mega
from cloneward.randomness import generator
from cloneward.targets.base import Answers
from cloneward.targets.oracle import MeteredOracle


def run(attack, target, budget, mode="label"):
    oracle = MeteredOracle(target, budget, mode, generator(0))
    attacker = Attacker(generator(0), "lenet5-fifth")
    state = attack.start(oracle, attacker)
    steps = list(attack.run(state, oracle, attacker))
    assert oracle.remaining == 0
    return state, steps


def test_it_learns_from_labels_and_records_a_falling_loss_each_round(target, dataset):
    _, steps = run(Mega(), target, 1500)
    losses = [step.measures["noise_set_loss"] for step in steps if step.measures]
    assert len(losses) >= 7
    assert losses[-1] < losses[0] / 2
    assert accuracy(steps[-1].clone, dataset.test) > 0.9


def test_the_search_balances_the_noise_set_and_then_stops(target):
    attack = Mega(train_generator=False, search_share=0.9, rounds=2, clone_epochs=0.01)
    state, _ = run(attack, target, 800)
    labels = target(state.generator.network(state.noise_set.items)).argmax(1)
    assert labels.bincount().tolist() == [10] * CLASSES
    assert state.searched < 720


def test_the_search_gives_up_on_a_class_that_never_comes(target):
    class Blind:
        shape, classes = target.shape, target.classes

        def answer(self, images, rng):
            return Answers(torch.eye(CLASSES)[target(images)[:, 1:].argmax(1) + 1])

    state, _ = run(Mega(clone_epochs=0.01), Blind(), 1000)
    assert state.searched == 300


def test_the_generator_makes_the_clone_surer_unless_it_is_frozen(target):
    doubts, weights = [], []
    for trained in (True, False):
        attack = Mega(train_generator=trained, rounds=3, clone_epochs=4, generator_epochs=3)
        state, steps = run(attack, target, 600)
        doubts.append(
            confidence_loss(steps[-1].clone.eval()(state.generator.network(state.noise_set.items))).mean()
        )
        weights.append(state.generator.network.project.weight)
    attacker = Attacker(generator(0), "lenet5-fifth")
    fresh = attack.start(MeteredOracle(target, 600, "label", generator(0)), attacker)
    assert doubts[0] < doubts[1] / 2
    assert weights[1].equal(fresh.generator.network.project.weight)


def test_a_balanced_set_gives_spare_slots_evenly_to_the_classes_that_can_fill_them():
    labels = torch.tensor([0] * 20 + [1] * 10 + [2])
    kept = BalancedSet.over(torch.zeros(9, dtype=torch.long))
    for rows in torch.arange(len(labels)).split(4):
        kept.offer(rows, labels[rows])
    assert kept.labels.bincount().tolist() == [4, 4, 1]
    assert labels[kept.items].equal(kept.labels)
    assert len(kept.items.unique()) == 9
    assert not kept.is_even(3)


def test_even_batches_draw_a_rare_class_as_often_as_a_common_one():
    labels = torch.tensor([5] * 98 + [2] * 2)
    rows = next(even_batches(labels, 4000, generator(0)))
    assert 0.45 < (labels[rows] == 2).float().mean() < 0.55
    assert len(rows.unique()) == 100
