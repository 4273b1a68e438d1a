"""The attacks on a gate, against one whose verdict is known: it passes bright images."""

from functools import partial

import pytest
import torch
from toy import CLASSES, SHAPE, steal, toy_images

from cloneward.attacks import ATTACKS
from cloneward.attacks.head import fitting_rows
from cloneward.attacks.treatments import partial_bayes, train_ddae
from cloneward.data.images import Images
from cloneward.defenses.output.modelguard import most_misleading
from cloneward.randomness import generator
from cloneward.targets.base import Answers, Target
from cloneward.targets.oracle import MeteredOracle, centred_logits

pytestmark = pytest.mark.slow


class Gated(Target):
    name, shape, classes = "gated", SHAPE, CLASSES

    def __init__(self, passes, abstains):
        self.passes, self.abstains, self.verdicts, self.sent = passes, abstains, [], []

    def answer(self, images, rng=None):
        passed = self.passes(images)
        self.verdicts += passed.tolist()
        self.sent += list(images)
        decoy = torch.tensor([0.25] * 4 if self.abstains else [0.2, 0.2, 0.25, 0.35])
        true = (torch.tensor([4.0, 1, 0, -1]) * (1 + images.mean((1, 2, 3))[:, None])).softmax(1)
        return Answers(torch.where(passed[:, None], true, decoy), ~passed)

    def digest(self):
        return "gated"


def share(verdicts):
    return sum(verdicts) / len(verdicts)


@pytest.mark.parametrize("abstains", [True, False])
def test_the_search_turns_to_what_passes(abstains):
    rng = generator(0)
    pool = torch.rand(400, *SHAPE, generator=rng) * 0.2
    pool[::4] += 0.7 * (torch.rand(100, 1, 1, 1, generator=rng) < 0.6)
    gate = Gated(lambda images: images.mean((1, 2, 3)) > 0.4, abstains)
    steal(ATTACKS.create("decoy-search:effort=0.01"), gate, 1000, images=Images(pool))
    assert share(gate.verdicts[:400]) < 0.2 and share(gate.verdicts[-200:]) > (0.7 if abstains else 0.35)


@pytest.mark.parametrize("abstains", [True, False])
def test_the_hider_is_as_bold_as_the_gate_allows(abstains):
    known = toy_images(10, seed=0)

    def boldness(radius):
        def distances(images):
            return (images - known.floats(slice(1))).abs().mean((1, 2, 3))

        gate = Gated(lambda images: distances(images) < radius, abstains)
        attack = ATTACKS.create("decoy-hide:effort=0.01")
        steal(attack, gate, 6000, images=known)
        assert share(gate.verdicts[-1000:]) > 0.5
        return distances(torch.stack(gate.sent[-1000:])).mean()

    assert boldness(0.25) > 1.5 * boldness(0.06)


def test_a_told_thief_gets_a_uniform_row_for_each_rejection_even_with_labels_only():
    gate, images = Gated(lambda images: images.mean((1, 2, 3)) > 0.5, False), torch.eye(2)[:, :1, None, None]
    oracle = MeteredOracle(gate, 2, "label", generator(0), told=True)
    assert oracle.query(images.expand(2, *SHAPE)).tolist() == [[1, 0, 0, 0], [0.25] * 4]


@pytest.mark.parametrize("false_share", [0.0, 0.6])
def test_robust_fitting_keeps_the_answers_that_one_head_explains(false_share):
    rng = generator(0)
    features = torch.randn(1000, 20, generator=rng) @ torch.randn(20, 100, generator=rng)
    targets = features @ torch.randn(100, 6, generator=rng)
    is_false = torch.rand(1000, generator=rng) < false_share
    targets[is_false] = targets[torch.randperm(1000, generator=rng)][is_false]
    rows = fitting_rows(features, targets)
    assert is_false[rows].float().mean() < 0.15 and len(rows) > 0.7 * (~is_false).sum()


def defend(rows, rng):
    return most_misleading(rows, 1.0)


@pytest.mark.parametrize("treatment", ["bayes", "ddae"])
def test_recovery_undoes_much_of_modelguard_w(treatment, monkeypatch):
    monkeypatch.setattr("cloneward.attacks.treatments._STEPS", 200)
    rng = generator(0)
    truth = (2.5 * torch.randn(100, 5, generator=rng)).softmax(1)
    served = defend(truth, rng)
    recover = partial(partial_bayes, defend) if treatment == "bayes" else train_ddae(defend, 5, seed=0)
    recovered = recover(served, rng)
    assert (recovered - truth).abs().sum(1).mean() < 0.6 * (served - truth).abs().sum(1).mean()
    errors = [(centred_logits(rows) - centred_logits(truth)).abs().mean() for rows in (recovered, served)]
    assert errors[0] < 0.6 * errors[1]
