import pytest
import torch
import torch.nn.functional as F
from toy import CLASSES, accuracy, steal

from cloneward.attacks.adaptive import Candidates, DecoyAware, requery_consistency
from cloneward.randomness import generator
from cloneward.targets.base import Answers, Target
from cloneward.targets.oracle import MeteredOracle

pytestmark = pytest.mark.slow


class Gated(Target):
    """A weak decoy defense: the images that `gate` accepts get true answers, and the rest `decoy`'s."""

    def __init__(self, target, gate, decoy):
        self.name, self.shape, self.classes = "gated", target.shape, target.classes
        self.target, self.gate, self.decoy, self.accepted = target, gate, decoy, []

    def answer(self, images, rng=None):
        self.accepted.append(accepted := self.gate(images))
        return Answers(torch.where(accepted[:, None], self.target(images), self.decoy(images)))

    def digest(self):
        return "gated"


def checksum(images):
    return images.mul(255).round().sum((1, 2, 3)).long()


def one_in_eight(images):
    return checksum(images) % 8 == 0


def darker_than(limit):
    return lambda images: images.mean((1, 2, 3)) < limit


def constant(images):
    return torch.tensor([0.001, 0.99, 0.008, 0.001]).expand(len(images), -1)


def uniform(images):
    return torch.full((len(images), CLASSES), 1 / CLASSES)


def hashed(images):
    return F.one_hot(checksum(images) % CLASSES, CLASSES).float()


@pytest.mark.parametrize("mode", ["probabilities", "label"])
def test_it_clones_through_decoys_that_it_can_learn(target, dataset, mode):
    # One class's true answers look like the decoy, so three in four is about the most there is to get.
    steps = steal(DecoyAware(survey=0.7, probes=0), Gated(target, one_in_eight, constant), 1500, mode)
    assert accuracy(steps[-1].clone, dataset.test) > 0.6


def test_it_steers_into_the_gate_of_a_target_that_abstains(target, dataset):
    gated = Gated(target, darker_than(0.12), uniform)
    steps = steal(DecoyAware(), gated, 1200)
    accepted = torch.cat(gated.accepted).float()
    assert accepted[-300:].mean() > 1.5 * accepted[:200].mean()
    assert accuracy(steps[-1].clone, dataset.test) > 0.7


def test_asking_again_exposes_decoys_that_come_from_a_hash(target, dataset):
    gated = Gated(target, darker_than(0.3), hashed)
    pixels = torch.cat([255 - dataset.test.pixels[:80], dataset.test.pixels[:20]])
    candidates = Candidates(
        pixels, gated(pixels / 255), decoy_residual=torch.ones(100), consistency=torch.ones(100)
    )
    oracle = MeteredOracle(gated, 1000, "probabilities", generator(0))
    requery_consistency(candidates, 301, oracle, generator(0))
    assert oracle.used == 301
    assert (candidates.ranking()[:20] >= 80).sum() >= 16
