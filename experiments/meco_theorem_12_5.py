"""MeCo's Theorem 12.5: the bound on a clone's excess loss, beside the loss that it reaches.

A network's constants are unknown, so the clone is a softmax regression with weight decay, for which
each can be computed. It learns 512 generated images, and gets a new answer from MeCo at every step.
Each figure is a mean over 3 seeds.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import cloneward
from cloneward.attacks.common.generators import build_generator
from cloneward.attacks.common.losses import kl_divergence
from cloneward.defenses.hardened import Hardened
from cloneward.randomness import generator
from cloneward.reporting.tables.table import Table, to_markdown

DECAY = 0.02
"""It makes the loss strongly convex, so it is the omega of the Polyak-Lojasiewicz condition."""
STEPS = 2000
DRAWS = 64
HEADER = ["Strength", "Bias τ²", "Noise ρ²", "Excess loss", "Bound"]


class Outcome(NamedTuple):
    bias: float
    noise: float
    excess_loss: float
    bound: float


def descend(features: Tensor, clean: Tensor, served: Tensor, rng: torch.Generator) -> Outcome:
    """`served` holds several draws of the defended answers, and each step takes one of them."""

    def loss(weights: Tensor) -> float:
        return float(kl_divergence(features @ weights, clean).mean() + DECAY / 2 * weights.square().sum())

    def gradient(weights: Tensor, answers: Tensor) -> Tensor:
        return features.T @ ((features @ weights).softmax(1) - answers) / len(features) + DECAY * weights

    smoothness = float(torch.linalg.matrix_norm(features, 2)) ** 2 / (2 * len(features)) + DECAY  # A
    rate = 1 / smoothness  # alpha
    start = best = reached = features.new_zeros(features.shape[1], clean.shape[1])
    for draw in torch.randint(len(served), (STEPS,), generator=rng):
        best = best - rate * gradient(best, clean)
        reached = reached - rate * gradient(reached, served[draw])

    # Neither the bias nor the noise depends on the weights, so d and D are 0.
    errors = gradient(start, served) - gradient(start, clean)
    bias, noise = float(errors.mean(0).square().sum()), float(errors.var(0, correction=0).sum())
    bound = (1 - rate * DECAY) ** STEPS * (loss(start) - loss(best))
    bound += (bias + smoothness * rate * noise) / DECAY
    return Outcome(bias, noise, loss(reached) - loss(best), bound)


def against(meco: Hardened, strength: float, seed: int) -> Outcome:
    rng = generator(seed)
    images = build_generator("light", meco.shape, rng).sample(512, rng)
    pixels = F.adaptive_avg_pool2d(images, 7).flatten(1).double()
    meco.guard.strength.zero_()
    clean = meco(images, rng)
    meco.guard.strength.fill_(strength)
    served = torch.stack([meco(images, rng) for _ in range(DRAWS)])
    return descend(F.pad(pixels - pixels.mean(0), (0, 1), value=1), clean.double(), served.double(), rng)


if __name__ == "__main__":
    model = cloneward.train("demo", arch="lenet5")
    meco = cloneward.harden(model, "demo", defense="meco:strength=0.1,epochs=5", max_accuracy_drop=100)
    rows = []
    for strength in (0, 0.05, 0.1, 0.2, 0.4):
        means = torch.tensor([against(meco, strength, seed) for seed in range(3)]).mean(0)
        rows.append([str(strength), *(f"{mean:.5f}" for mean in means)])
    print(to_markdown(Table("", HEADER, rows)))
