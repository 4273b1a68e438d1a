import pytest
import torch
from fashion import FROZEN, RecordingOracle
from toy import CLASSES, accuracy

from cloneward.attacks import Attacker
from cloneward.attacks.data_free.mega import Mega, confidence_loss
from cloneward.attacks.replay import BalancedSet, even_batches
from cloneward.randomness import generator
from cloneward.targets.base import Answers
from cloneward.targets.oracle import MeteredOracle

pytestmark = pytest.mark.slow


def run(attack, target, budget, mode="label"):
    oracle = RecordingOracle(target, budget, mode, generator(0))
    attacker = Attacker(generator(0), "lenet5-fifth")
    state = attack.start(oracle, attacker)
    steps = list(attack.run(state, oracle, attacker))
    state.sent = torch.cat(oracle.sent)
    return state, steps


def traced(steps, measure):
    return [step.measures[measure] for step in steps if step.measures]


def test_it_learns_from_labels_and_records_a_falling_loss_each_round(target, dataset):
    _, steps = run(Mega(fresh_codes=False, temperature=1, clone_epochs=5), target, 1500)
    losses = traced(steps, "noise_set_loss")
    assert len(losses) >= 7
    assert losses[-1] < losses[0] / 2
    assert accuracy(steps[-1].clone, dataset.test) > 0.9


def test_the_search_balances_the_noise_set_and_then_stops(target):
    attack = Mega(train_generator=False, fresh_codes=False, search_share=0.9, rounds=2, clone_epochs=0.01)
    state, _ = run(attack, target, 800)
    assert target(state.images(state.codes)).argmax(1).bincount().tolist() == [10] * CLASSES
    assert state.searched < 720


@pytest.mark.parametrize("trained", [True, False])
@pytest.mark.parametrize("fresh", [True, False])
def test_no_image_is_paid_for_twice(target, trained, fresh):
    state, _ = run(Mega(train_generator=trained, fresh_codes=fresh, rounds=3, clone_epochs=0.1), target, 400)
    assert len(state.sent) == (400 if trained or fresh else state.searched)
    assert len(state.sent.unique(dim=0)) > 0.98 * len(state.sent)  # two codes may both give a black image


def test_without_kept_answers_round_0_learns_the_noise_set_from_the_search(target):
    attack = Mega(train_generator=False, fresh_codes=False, keep_answers=False, clone_epochs=0.01)
    state, _ = run(attack, target, 400, "probabilities")
    images, answers = state.replay[:]
    torch.testing.assert_close(answers.sum(0), target(state.images(state.codes)).sum(0))
    torch.testing.assert_close(answers, target(images), atol=0.05, rtol=0)


def test_the_trace_shows_how_far_images_and_labels_move(target):
    settings = {"rounds": 2, "clone_epochs": 1, "fresh_codes": False}
    state, moving = run(Mega(generator_rate=0.01, **settings), target, 400, "probabilities")
    _, still = run(Mega(generator_rate=FROZEN, **settings), target, 400, "probabilities")
    assert traced(moving, "image_movement")[0] > 0.1 > 100 * traced(still, "image_movement")[1]
    assert traced(moving, "labels_changed")[0] > 0.1 > traced(still, "labels_changed")[1]
    first_round = state.sent[state.searched :][: len(state.codes)]
    assert traced(moving, "target_confidence")[0] == pytest.approx(target(first_round).amax(1).mean().item())


def test_the_search_gives_up_on_a_class_that_never_comes(target):
    class Blind:
        shape, classes, threshold = target.shape, target.classes, None

        def answer(self, images, rng):
            return Answers(torch.eye(CLASSES)[target(images)[:, 1:].argmax(1) + 1])

    state, _ = run(Mega(clone_epochs=0.01), Blind(), 1000)
    assert state.searched == 300


def test_the_generator_makes_the_clone_surer_unless_it_is_frozen(target):
    doubts, weights = [], []
    for trained in (True, False):
        attack = Mega(train_generator=trained, rounds=3, clone_epochs=4, generator_epochs=3, diversity=0)
        state, steps = run(attack, target, 600)
        doubts.append(confidence_loss(steps[-1].clone.eval()(state.images(state.codes))).mean())
        weights.append(state.generator.network.project.weight)
    attacker = Attacker(generator(0), "lenet5-fifth")
    fresh = attack.start(MeteredOracle(target, 600, "label", generator(0)), attacker)
    assert doubts[0] < 0.7 * doubts[1]
    assert weights[1].equal(fresh.generator.network.project.weight)


def test_a_balanced_set_gives_spare_slots_evenly_to_the_classes_that_can_fill_them():
    labels = torch.tensor([0] * 20 + [1] * 10 + [2])
    kept = BalancedSet(torch.zeros(9, dtype=torch.long))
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
