"""Four classes of 16x16 images: a bright bar along the top, the bottom, the left or the right."""

import torch
import torch.nn.functional as F

from cloneward.attacks import Attacker
from cloneward.data.images import Dataset, Images
from cloneward.models.zoo import build_network
from cloneward.randomness import generator
from cloneward.targets.local import WrappedTarget
from cloneward.targets.oracle import MeteredOracle
from cloneward_runtime.shape import ImageShape

SHAPE = ImageShape(1, 16, 16)
CLASSES = 4


def toy_images(count, seed):
    rng = generator(seed)
    labels = torch.arange(count) % CLASSES
    offsets = torch.randint(1, 4, (count, 1), generator=rng) + 8 * (labels[:, None] % 2)
    band = ((torch.arange(16) >= offsets) & (torch.arange(16) < offsets + 3)).float()
    bars = torch.where(labels[:, None, None] < 2, band[:, :, None], band[:, None, :])
    brightness = 0.5 + 0.4 * torch.rand(count, 1, 1, generator=rng)
    pixels = bars * brightness + 0.1 * torch.rand(count, 16, 16, generator=rng)
    return Images((pixels[:, None] * 255).byte(), labels)


def toy_dataset():
    return Dataset(
        "toy", toy_images(800, 0), toy_images(200, 1), class_names=("top", "bottom", "left", "right")
    )


def train_toy_target(dataset):
    rng = generator(0)
    network = build_network("lenet5-fifth", SHAPE, CLASSES, rng)
    optimiser = torch.optim.Adam(network.parameters(), 3e-3)
    for _ in range(100):
        batch = dataset.train.sample(32, rng)
        optimiser.zero_grad()
        F.cross_entropy(network(batch.floats()), batch.labels).backward()
        optimiser.step()
    return WrappedTarget.of_network(network, "lenet5-fifth", SHAPE, CLASSES)


def steal(attack, target, budget, mode="probabilities", images=None, clone="lenet5-fifth", seed=0):
    """Run an attack to its end, and give all its steps."""
    oracle = MeteredOracle(target, budget, mode, generator(seed, "target"))
    attacker = Attacker(generator(seed), clone, images)
    return list(attack.run(attack.start(oracle, attacker), oracle, attacker))


@torch.no_grad()
def accuracy(network, images):
    return (network.eval()(images.floats()).argmax(1) == images.labels).float().mean().item()
