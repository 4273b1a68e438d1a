"""The kernelised Wasserstein gradient flow with which MeCo simulates its worst-case test data."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cloneward.defenses.common.probabilities import TINY


def velocity(points: Tensor, gradients: Tensor) -> Tensor:
    """Equation 27 for a batch of rows: the loss's gradients, smoothed by the kernel, plus repulsion."""
    count = len(points)
    if count == 1:
        return gradients
    points = points - points.mean(0)
    lengths = points.square().sum(1)
    squares = (lengths[:, None] + lengths - 2 * points @ points.T).clamp_min(0).fill_diagonal_(0)
    rows, columns = torch.triu_indices(count, count, 1)
    # The median heuristic: a point's neighbours together weigh about as much as the point itself.
    bandwidth = squares[rows, columns].median().clamp_min(1e-6) / math.log(count + 1)
    kernel = torch.exp(-squares / bandwidth)
    repulsion = 2 / bandwidth * (kernel.sum(1, keepdim=True) * points - kernel @ points)
    return (kernel @ gradients + repulsion) / count


def flow(network: nn.Module, images: Tensor, labels: Tensor, steps: int, step_size: float) -> Tensor:
    """Move a batch towards a higher loss, by `step_size` a step as a root mean square over its pixels."""
    training = network.training
    network.eval()  # so that an image's gradient is its own, and batch statistics stay as they are
    for _ in range(steps):
        with torch.enable_grad():
            moving = images.detach().requires_grad_()
            (gradients,) = torch.autograd.grad(
                F.cross_entropy(network(moving), labels, reduction="sum"), moving
            )
        move = velocity(images.flatten(1), gradients.flatten(1)).reshape(images.shape)
        images = (images + step_size * move / move.square().mean().sqrt().clamp_min(TINY)).clamp(0, 1)
    network.train(training)
    return images
