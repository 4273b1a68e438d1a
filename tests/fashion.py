"""The shipped Fashion-MNIST sample at half size, and a model of it that is harder to copy than the toy."""

from dataclasses import dataclass, field
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cloneward.attacks import ATTACKS, Attacker
from cloneward.attacks.trainer import logit_distance
from cloneward.data.images import Dataset, Images
from cloneward.data.load import open_data
from cloneward.defenses import DEFENSES, Owner
from cloneward.defenses.hardened import Hardened
from cloneward.models.zoo import build_network
from cloneward.randomness import generator
from cloneward.targets.local import WrappedTarget
from cloneward.targets.oracle import MeteredOracle
from cloneward_runtime.shape import ImageShape

SHAPE = ImageShape(1, 14, 14)
CLASSES = 10
DECOY = "decoy:steps=150,strength=0.02"
"""Both attacks and defenses are tested on it, and it is slow to fit."""
FROZEN = 1e-12
"""A rate or a step that changes nothing, for settings that refuse zero."""


@cache
def sample():
    def halved(images):
        return Images(F.avg_pool2d(images.floats(), 2).mul(255).round().byte(), images.labels)

    data = open_data("demo")
    return Dataset("fashion", halved(data.train), halved(data.test))


@cache
def model():
    rng, steps = generator(0), 300
    network = build_network("compact", SHAPE, CLASSES, rng)
    optimiser = torch.optim.Adam(network.parameters())
    for step in range(steps):
        batch = sample().train.sample(64, rng)
        optimiser.param_groups[0]["lr"] = 6e-3 * (1 - step / steps)
        optimiser.zero_grad()
        F.cross_entropy(network(batch.floats()), batch.labels).backward()
        optimiser.step()
    return WrappedTarget.of_network(network, "compact", SHAPE, CLASSES)


@cache
def hardened(defense):
    return Hardened.fit(model(), DEFENSES.create(defense), Owner(sample().train, generator(0), b"a test key"))


class RecordingOracle(MeteredOracle):
    """Keeps each batch as the attack sent it, before any clipping."""

    def __init__(self, *args):
        super().__init__(*args)
        self.sent = []

    def query(self, images):
        self.sent.append(images.detach().clone())
        return super().query(images)


@dataclass(frozen=True)
class RecordingAttacker(Attacker):
    """Keeps the networks that the attack asks for, and the batches that they are trained on."""

    networks: list = field(default_factory=list)
    studied: list = field(default_factory=list)

    def new_clone(self, oracle):
        def record(network, inputs):
            if network.training:
                self.studied.append(inputs[0].detach())

        self.networks.append(super().new_clone(oracle))
        self.networks[-1].register_forward_pre_hook(record)
        return self.networks[-1]


@dataclass
class Theft:
    clone: nn.Module
    networks: list
    queries: Tensor
    studied: Tensor

    @property
    def last_queries(self):
        """The last quarter, by when an attack that steers has had time to."""
        return self.queries[-len(self.queries) // 4 :]

    @property
    def accuracy(self):
        return accuracy(self.clone)


@cache
def steal(attack, budget, target=None, mode="probabilities", images=0, seed=0):
    """Run an attack to its end, by default against the undefended model. It owns that many `images`."""
    attack = ATTACKS.create(attack)
    attacker = RecordingAttacker(generator(seed), "compact", sample().train[:images] if images else None)
    oracle = RecordingOracle(target or model(), budget, mode, generator(seed, "target"))
    *_, last = attack.run(attack.start(oracle, attacker), oracle, attacker)
    clone, *networks = (network.eval().requires_grad_(False) for network in (last.clone, *attacker.networks))
    return Theft(clone, networks, torch.cat(oracle.sent), torch.cat(attacker.studied))


def climb(attack, loss=logit_distance, target=None):
    """How many times its generator multiplies the `loss` of a clone that does not learn."""

    def reached(rate, budget, target=None):
        settings = f"directions=2,batch_size=48,clone_steps=1,clone_rate={FROZEN},generator_rate={rate}"
        theft = steal(f"{attack},{settings}", budget, target)
        return loss(theft.clone(theft.last_queries), model()(theft.last_queries)).mean().item()

    return reached(5e-3, 4000, target) / reached(FROZEN, 800)


def share(mask):
    return mask.float().mean().item()


@torch.no_grad()
def accuracy(classifier):
    return share(classifier(sample().test.floats()).argmax(1) == sample().test.labels)
