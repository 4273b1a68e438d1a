"""MeCo's Theorems 12.4 and 12.5, which bound what one step and what many do to a clone's loss.

A network's constants are unknown, so the clone is a softmax regression with weight decay, for which
each can be computed. It learns 512 generated images, and gets a new answer from MeCo at every step.
Each figure is a mean over 3 seeds.
"""

from statistics import fmean
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import cloneward
from cloneward.attacks.generative import build_generator
from cloneward.attacks.trainer import kl_divergence
from cloneward.defenses.hardened import Hardened
from cloneward.randomness import generator
from cloneward.reporting.tables.table import Table, to_markdown

DECAY = 0.02
"""It makes the loss strongly convex, so it is the omega of the Polyak-Lojasiewicz condition."""
STEPS = 2000
CHECKED_STEPS = 50
DRAWS = 64
HEADER = ["Strength", "Bias τ²", "Noise ρ²", "Excess loss", "Bound of 12.5"]
HEADER += ["12.4 holds, % of steps", "Without its τ²"]


class Outcome(NamedTuple):
    bias: float
    noise: float
    excess_loss: float
    bound: float
    step_holds: float
    """The share of steps that keep Theorem 12.4's bound."""
    holds_without_bias: float


def descend(features: Tensor, clean: Tensor, served: Tensor, rng: torch.Generator) -> Outcome:
    """`served` holds several draws of the defended answers, and each step takes one of them."""

    def loss(weights: Tensor) -> float:
        return float(kl_divergence(features @ weights, clean).mean() + DECAY / 2 * weights.square().sum())

    def gradient(weights: Tensor, answers: Tensor) -> Tensor:
        return features.T @ ((features @ weights).softmax(1) - answers) / len(features) + DECAY * weights

    smoothness = float(torch.linalg.matrix_norm(features, 2)) ** 2 / (2 * len(features)) + DECAY  # A
    rate = 1 / smoothness  # alpha
    start = best = reached = features.new_zeros(features.shape[1], clean.shape[1])

    # Neither the bias nor the noise depends on the weights, so d and D are 0.
    errors = gradient(start, served) - gradient(start, clean)
    bias, noise = float(errors.mean(0).square().sum()), float(errors.var(0, correction=0).sum())

    def keeps_step_bound(weights: Tensor, bias: float) -> bool:
        expected = fmean(map(loss, weights - rate * gradient(weights, served)))
        slope = float(gradient(weights, clean).square().sum())
        return expected <= loss(weights) + rate / 2 * (bias - slope + rate * smoothness * noise) + 1e-12

    kept = []
    for step, draw in enumerate(torch.randint(len(served), (STEPS,), generator=rng)):
        if step < CHECKED_STEPS:
            kept.append([keeps_step_bound(reached, bias), keeps_step_bound(reached, 0)])
        best = best - rate * gradient(best, clean)
        reached = reached - rate * gradient(reached, served[draw])

    bound = (1 - rate * DECAY) ** STEPS * (loss(start) - loss(best))
    bound += (bias + smoothness * rate * noise) / DECAY
    return Outcome(
        bias, noise, loss(reached) - loss(best), bound, *torch.tensor(kept).double().mean(0).tolist()
    )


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
    for strength in (0, 0.1, 0.4):
        means = torch.tensor([against(meco, strength, seed) for seed in range(3)]).mean(0)
        rows.append(
            [
                str(strength),
                *(f"{mean:.5f}" for mean in means[:4]),
                *(f"{100 * mean:.0f}" for mean in means[4:]),
            ]
        )
    print(to_markdown(Table("", HEADER, rows)))
