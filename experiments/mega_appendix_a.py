"""MEGA's Appendix A: what becomes of the input gradients of KL and of cross entropy as a clone converges.

The clone is the target with noise on its weights, so that it can come as close as we like. Each
figure is a mean over 3 seeds of 256 generated images.
"""

import copy

import torch
from torch import Tensor, nn

import cloneward
from cloneward.attacks.generative import build_generator
from cloneward.attacks.trainer import Loss, cross_entropy, kl_divergence
from cloneward.randomness import generator
from cloneward.reporting.tables.table import Table, to_markdown
from cloneward.targets.base import Target

DISTANCES = (0.3, 0.03, 0.003, 0.0003)
HEADER = ["Noise on the weights", "Black box, KL", "Black box, CE", "White box, KL", "White box, CE"]


def near(target: nn.Module, distance: float, rng: torch.Generator) -> nn.Module:
    clone = copy.deepcopy(target).requires_grad_(False)
    for weights in clone.parameters():
        weights += distance * weights.abs().mean() * torch.randn(weights.shape, generator=rng)
    return clone


def gradient_norm(loss: Loss, clone: nn.Module, target: nn.Module, images: Tensor, white_box: bool) -> float:
    images = images.clone().requires_grad_()
    answers = target(images).softmax(1)
    losses = loss(clone(images), answers if white_box else answers.detach())
    return float(torch.autograd.grad(losses.sum(), images)[0].flatten(1).norm(dim=1).mean())


def gradient_norms(model: Target, distance: float, seed: int) -> list[float]:
    """In the order of `HEADER`."""
    rng, network = generator(seed), model.network()
    assert network is not None
    target = copy.deepcopy(network).double().eval()
    images = build_generator("light", model.shape, rng).sample(256, rng).double()
    clone = near(target, distance, rng)
    return [
        gradient_norm(loss, clone, target, images, white_box)
        for white_box in (False, True)
        for loss in (kl_divergence, cross_entropy)
    ]


if __name__ == "__main__":
    model = cloneward.train("demo", arch="lenet5")
    rows = []
    for distance in DISTANCES:
        norms = torch.tensor([gradient_norms(model, distance, seed) for seed in range(3)]).mean(0)
        rows.append([str(distance), *(f"{norm:.4f}" for norm in norms)])
    print(to_markdown(Table("", HEADER, rows)))
