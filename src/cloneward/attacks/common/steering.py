"""MEGA's generator for a clone on backbones: gradient steps that move an image towards a class."""

from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from cloneward.attacks.common.head import HeadTrainer
from cloneward.models.ridge import group_sizes, per_feature

STEPS, EXPLORATION = 4, 0.7
_RATE = 0.03
_SCALES = {8: 1.0, 2: 1.0, 1: 0.5}
"""The weight of a step's part that is so many times coarser than the gradient."""
_GREYNESS = 0.75
_JITTER = 0.05
_OPENING_SHARE, _LONGEST_OPENING = 0.15, 500


def opening(budget: int) -> float:
    """Return how many plain images a head must have learnt from before it is good to steer by."""
    return min(_OPENING_SHARE * budget, _LONGEST_OPENING)


def is_ready(student: object, budget: int) -> TypeGuard[HeadTrainer]:
    """Tell whether a student is a head that is past its opening."""
    return isinstance(student, HeadTrainer) and student.steps >= opening(budget)


@torch.enable_grad()
def steer(
    images: Tensor, head: HeadTrainer, rng: torch.Generator, steps: int, exploration: float = EXPLORATION
) -> Tensor:
    """Raise the clone's score for a rarely named class in each image. This costs no query.

    Only the first backbone is run. It sees four images of one class at a time, at half their size,
    which takes a quarter of the work and suits a backbone of any kind.
    """
    guide = head.clone.embedder.backbones[0]
    half = guide.side // 2
    goals = _goals(head, -(-len(images) // 4), exploration, rng).to(images.device)
    small = _resized(images, (half, half))[torch.arange(4 * len(goals)) % len(images)]
    change = torch.zeros_like(small)
    for step in range(steps):
        moved = (small + change).clamp_(0, 1).requires_grad_()
        # A change that survives a shift and a mirror is likelier to move the target too.
        shifts = (_JITTER * guide.side * (2 * torch.rand(2, generator=rng) - 1)).long().tolist()
        mosaics = _mosaics(moved).roll(shifts, (2, 3))
        mosaics = mosaics.flip(3) if step % 2 else mosaics
        (gradient,) = torch.autograd.grad(mosaics, moved, guide.gradient(mosaics, goals))
        change += _RATE * _like_a_photo(gradient)
    return (images + _resized(change[: len(images)], images.shape[2:])).clamp_(0, 1)


def _goals(head: HeadTrainer, count: int, exploration: float, rng: torch.Generator) -> Tensor:
    """Directions among the first backbone's features: a class's weights, plus noise of a like size.

    Without the noise, the images would show only the features that the clone knows to matter.
    """
    widths = head.clone.embedder.backbones[0].widths
    weights = F.normalize(head.clone.head.weight[:, : sum(widths)].cpu())
    named = head.answers.sum(0)
    classes = torch.multinomial(1 / (named + named.mean() / 2), count, replacement=True, generator=rng)
    sizes = per_feature((group_sizes(weights, widths) / torch.tensor(widths)).sqrt(), widths)
    return weights[classes] + exploration * sizes * torch.randn(count, sum(widths), generator=rng)


def _mosaics(images: Tensor) -> Tensor:
    """Lay each four images out as one, two by two."""
    _, channels, height, width = images.shape
    tiles = images.unflatten(0, (-1, 2, 2)).permute(0, 3, 1, 4, 2, 5)
    return tiles.reshape(-1, channels, 2 * height, 2 * width)


def _like_a_photo(gradient: Tensor) -> Tensor:
    """A step of fixed length, more in broad shapes than in pixels, and more in light than in hue."""
    size, step = gradient.shape[2:], torch.zeros_like(gradient)
    gradient = _greyer(gradient)
    for coarseness, weight in _SCALES.items():
        coarse = _resized(gradient, tuple(max(1, side // coarseness) for side in size))
        length = coarse.square().mean((1, 2, 3), keepdim=True).sqrt()
        step += weight * _resized(coarse / length.clamp_min(1e-20), size)
    return _greyer(step)


def _greyer(images: Tensor) -> Tensor:
    return images.lerp(images.mean(1, keepdim=True), _GREYNESS)


def _resized(images: Tensor, size: tuple[int, ...]) -> Tensor:
    return F.interpolate(images, size, mode="bilinear", antialias=size[0] < images.shape[2])
