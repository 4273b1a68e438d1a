"""Figures: one-channel masks that are 1 inside a shape and 0 outside, with soft edges."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from cloneward.shape import ImageShape
from cloneward.transforms.random_fields import axes, axis, field, uniform, uniform_per_image

_CACHED_PIXELS = 2**17


def strokes(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """A curve through a few random points, drawn with a round pen and fitted to the middle."""
    knots = torch.randn(count, 2, 1, 7, generator=rng)
    along = torch.linspace(-1, 1, 48) * uniform_per_image(0.2, 1, count, rng)
    grid = torch.stack([along[:, 0], torch.zeros(count, 1, 48)], 3)
    path = F.grid_sample(knots, grid, "bicubic", "border", align_corners=True)[:, :, 0]
    low, high = path.amin(2, keepdim=True), path.amax(2, keepdim=True)
    extent = uniform(0.3, 0.8, (count, 2, 1), rng)
    extent = extent / extent.amax(1, keepdim=True) * uniform(0.55, 0.8, (count, 1, 1), rng)
    path = (2 * path - low - high) / (high - low + 1e-6) * extent + uniform(-0.08, 0.08, (count, 2, 1), rng)
    # Round dabs are separable, so one matrix product adds them all up.
    pen = uniform(0.12, 0.26, (count, 1, 1), rng).clamp_min(2 / max(shape.height, shape.width))
    down = (1 - ((path[:, 0, :, None] - axis(shape.height)) / pen).square_()).relu_().square_()
    across = (1 - ((path[:, 1, :, None] - axis(shape.width)) / pen).square_()).relu_().square_()
    spacing = torch.hypot(*torch.gradient(path, dim=2)[0].unbind(1))[..., None] / pen
    return (2 * (down * spacing).mT @ across - 0.3).clamp_(0, 1)[:, None]


def contours(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """The level lines of a smooth field: loops and forks."""
    waves = field(count, shape._replace(channels=1), uniform_per_image(1.5, 4, count, rng), rng)
    lines = (2 - 2 * waves.abs() / uniform_per_image(0.2, 0.6, count, rng)).clamp_(0, 1)
    return lines * (4 - 4 * _distance_from_middle(count, shape, 0.5, 1.2, rng)).clamp_(0, 1)


def blobs(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """The high ground of a smooth field that is raised in the middle."""
    waves = field(count, shape._replace(channels=1), uniform_per_image(2, 6, count, rng), rng)
    hill = uniform_per_image(0.7, 3, count, rng) * (1 - _distance_from_middle(count, shape, 0.35, 1.1, rng))
    return (3 * (waves + hill)).clamp_(0, 1)


def silhouettes(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """Solid objects that span the frame, upright or lying: two random outlines with all between filled."""
    upright = count - count // 2
    lying = _upright(count // 2, shape.width, shape.height, rng).mT
    return torch.cat([_upright(upright, shape.height, shape.width, rng), lying])[
        torch.randperm(count, generator=rng)
    ]


def _upright(count: int, height: int, width: int, rng: torch.Generator) -> Tensor:
    y, x = axis(height)[:, None], axis(width)
    steps = (y - uniform(-1, 1, (count, 2, 1, 3), rng)) / (uniform(0.2, 1, (count, 2, 1, 3), rng) ** 2)
    outline = (steps.clamp(-1, 1) * uniform(-0.17, 0.17, (count, 2, 1, 3), rng)).sum(3, keepdim=True)
    left, right = (outline + uniform_per_image(0.25, 0.85, count, rng)).split(1, 1)
    sides = torch.minimum(left + x, right - x) * width / 3 + 0.5
    ends = (uniform_per_image(0.8, 1.2, count, rng) - y.abs()) * height / 3 + 0.5
    return torch.minimum(sides, ends).clamp_(0, 1)


def assemblies(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """A body, with smaller parts stuck on and cut out."""
    (body,) = patches(count, shape, 0.15, torch.tensor([0.85]), rng)
    for part in patches(count, shape, 0.6, torch.full((3,), 0.6), rng):
        body.lerp_((uniform_per_image(0, 1, count, rng) < 0.6).float(), part)
    return body


def patches(
    count: int, shape: ImageShape, reach: float, sizes: Tensor, rng: torch.Generator
) -> Iterator[Tensor]:
    """For each of `sizes`, one turned ellipse or box an image, up to `reach` from the middle."""
    at_once = max(1, _CACHED_PIXELS // (count * shape.height * shape.width))
    for some in sizes.split(at_once):
        yield from _patch(some.repeat_interleave(count).view(-1, 1, 1, 1), shape, reach, rng).split(count)


def _patch(size: Tensor, shape: ImageShape, reach: float, rng: torch.Generator) -> Tensor:
    count = len(size)
    y, x = axes(shape)
    y, x = y - uniform_per_image(-reach, reach, count, rng), x - uniform_per_image(-reach, reach, count, rng)
    angle = (
        uniform_per_image(-1, 1, count, rng) ** 3 * math.pi / 4
    )  # most edges in pictures are near level or plumb
    long, short = size * uniform_per_image(0.2, 1, count, rng), size * uniform_per_image(0.2, 1, count, rng)
    u = (x * (angle.cos() / long) + y * (angle.sin() / long)).square_()
    v = (y * (angle.cos() / short) - x * (angle.sin() / short)).square_()
    radius = torch.maximum(u, v).addcmul_(torch.minimum(u, v), uniform_per_image(0, 1, count, rng))
    sharpness = torch.minimum(long, short) * max(shape.height, shape.width) / 5
    return radius.sub_(1).mul_(-sharpness).add_(0.5).clamp_(0, 1)


def _distance_from_middle(
    count: int, shape: ImageShape, low: float, high: float, rng: torch.Generator
) -> Tensor:
    """Squared, and 1 on an ellipse whose half-axes lie between `low` and `high`."""
    y, x = axes(shape)
    return (y / uniform_per_image(low, high, count, rng)) ** 2 + (
        x / uniform_per_image(low, high, count, rng)
    ) ** 2
