import torch
from toy import CLASSES, SHAPE, toy_images

from cloneward.attacks.common.learner import Learner
from cloneward.attacks.common.losses import cross_entropy
from cloneward.models.zoo import build_network
from cloneward.randomness import generator


def muon_learner():
    return Learner(build_network("lenet5-fifth", SHAPE, CLASSES, generator(0)), "muon", 3e-3, "cosine")


def step(learner, clock):
    images = toy_images(32, 0)
    learner.fit(images.floats(), torch.eye(CLASSES)[images.labels], cross_entropy, clock)
    return torch.cat([weight.detach().flatten() for weight in learner.network.parameters()])


def test_muon_and_adam_between_them_move_every_weight():
    learner = muon_learner()
    before = [weight.clone() for weight in learner.network.parameters()]
    step(learner, 0)
    assert not any(map(torch.equal, before, learner.network.parameters()))


def test_the_schedule_stops_both():
    learner = muon_learner()
    assert torch.equal(step(learner, 0), step(learner, 1))
