"""Families of generated images. Each draws float32 NCHW in 0..1 on the CPU, in any shape."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from cloneward.shape import ImageShape
from cloneward.synthetic.fields import axes, axis, each, field, fractal, uniform

Family = Callable[[int, ImageShape, torch.Generator], Tensor]


def noise(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    return torch.rand(count, *shape, generator=rng)


def clouds(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    waves = fractal(count, shape, each(0.7, 2, count, rng), rng)
    return (each(0.3, 0.9, count, rng) + each(0.03, 0.3, count, rng) * waves).clamp(0, 1)


def _paint(mask: Tensor, shape: ImageShape, rng: torch.Generator) -> Tensor:
    images = mask * clouds(len(mask), shape, rng)
    return torch.where(each(0, 1, len(mask), rng) < 0.25, 1 - images, images)


def blobs(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    y, x = axes(shape)
    waves = field(count, shape._replace(channels=1), each(1.5, 5, count, rng), rng)
    return _paint((4 * (waves + each(0, 3, count, rng) * (0.5 - x * x - y * y))).clamp(0, 1), shape, rng)


def contours(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    waves = field(count, shape._replace(channels=1), each(1.5, 4, count, rng), rng)
    return _paint((2 - 2 * waves.abs() / each(0.15, 0.5, count, rng)).clamp(0, 1), shape, rng)


def strokes(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    knots = uniform(-0.7, 0.7, (count, 2, 1, 5), rng)
    path = F.interpolate(knots, (1, 48), mode="bicubic", align_corners=True).transpose(2, 3)
    width = each(0.05, 0.12, count, rng)[:, 0]
    down = (1 - ((path[:, 0] - axis(shape.height)) / width / 2) ** 2).clamp_min(0) ** 2
    across = (1 - ((path[:, 1] - axis(shape.width)) / width / 2) ** 2).clamp_min(0) ** 2
    return _paint(((down.mT @ across)[:, None] - 0.3).clamp(0, 1), shape, rng)


def leaves(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    y, x = axes(shape)
    images = clouds(count, shape, rng)
    for leaf in range(12):
        down = (y - each(-1, 1, count, rng)) / each(0.3, 1, count, rng)
        across = (x - each(-1, 1, count, rng)) / each(0.3, 1, count, rng)
        mask = (4 - 4 * (1 + leaf) * (down * down + across * across)).clamp(0, 1)
        images = images.lerp(uniform(0, 1, (count, shape.channels, 1, 1), rng), mask)
    return images


FAMILIES: Mapping[str, Family] = {
    "strokes": strokes,
    "contours": contours,
    "blobs": blobs,
    "leaves": leaves,
    "clouds": clouds,
}
