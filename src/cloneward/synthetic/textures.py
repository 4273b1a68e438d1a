"""Textures that cover the frame. Channel 0 is brightness; any others are tints, neutral at one half."""

import math

import torch
from torch import Tensor

from cloneward.shape import ImageShape
from cloneward.synthetic.shapes import patches
from cloneward.transforms.augmentations import warp
from cloneward.transforms.random_fields import axes, field, fractal, uniform, uniform_per_image


def black(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    images = torch.full((count, *shape), 0.5)
    images[:, 0] = 0
    return images


def solid(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """One tint at full brightness."""
    colours = _colours(count, shape, rng)
    colours[:, 0] = 1
    return colours.expand(count, *shape)


def clouds(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """Noise with the spectrum of photographs, from smooth shading to grain."""
    waves = _grain(count, shape, 0.2, rng)
    if tints := shape.channels - 1:
        # Tints change slowly, or along with the brightness.
        drift = field(count, shape._replace(channels=tints), uniform_per_image(1, 5, count, rng), rng)
        drift = drift * uniform_per_image(0, 0.15, count, rng) + waves * uniform(
            -1, 1, (count, tints, 1, 1), rng
        )
        waves = torch.cat([waves, drift], 1)
    return waves.add_(0.15 + 0.75 * _colours(count, shape, rng))


def creases(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """A cloud crossed by a few thin lines, as seams, folds and cracks are."""
    y, x = axes(shape)
    images = clouds(count, shape, rng)
    for _ in range(3):
        angle = (
            uniform_per_image(-1, 1, count, rng) ** 5 * math.pi / 4
            + (uniform_per_image(0, 1, count, rng) < 0.3) * math.pi / 2
        )
        sharpness = uniform_per_image(8, 20, count, rng)
        across = (x - uniform_per_image(-0.6, 0.6, count, rng)) * sharpness * angle.cos()
        down = (y - uniform_per_image(-0.8, 0.8, count, rng)) * sharpness * angle.sin()
        line = (1 - (across + down).abs_()).relu_()
        reach = (4 * (1 + uniform_per_image(-1.5, 1.5, count, rng) * y)).clamp_(0, 1)
        images[:, :1] *= 1 + line.mul_(reach * uniform_per_image(-1, 0.5, count, rng))
    return images


def horizons(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """A faint cloud above a ragged line, and another below it."""
    y, _ = axes(shape)
    ragged = field(
        count, shape._replace(channels=1), uniform_per_image(1, 6, count, rng), rng
    ) * uniform_per_image(0, 0.3, count, rng)
    below = (
        (y + ragged + uniform_per_image(-0.7, 0.7, count, rng)) * uniform_per_image(1, 12, count, rng)
    ).clamp_(0, 1)
    sky = clouds(count, shape, rng).lerp_(_colours(count, shape, rng), 0.7)
    return sky.lerp_(clouds(count, shape, rng), below)


def gratings(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """Wavy stripes and checks."""
    y, x = axes(shape)
    angle, pitch = uniform_per_image(0, math.pi, count, rng), uniform_per_image(1, 3.3, count, rng).exp()
    sway = field(
        count, shape._replace(channels=1), uniform_per_image(1, 4, count, rng), rng
    ) * uniform_per_image(0, 2, count, rng)
    stripes = (x * (pitch * angle.cos()) + y * (pitch * angle.sin()) + sway).sin_()
    crossing = (y * (pitch * angle.cos()) - x * (pitch * angle.sin()) + sway).sin_()
    pattern = (stripes + crossing * uniform_per_image(-1, 1, count, rng).relu()).add_(0.5).clamp_(0, 1)
    return _colours(count, shape, rng).lerp(_colours(count, shape, rng), pattern)


def leaves(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """Dead leaves: ever smaller flat patches that hide each other."""
    images = _colours(count, shape, rng).expand(count, *shape).clone()
    for mask in patches(count, shape, 0.8, 1.3 * 0.82 ** torch.arange(10), rng):
        images.lerp_(_colours(count, shape, rng), mask)
    images[:, :1] += _grain(count, shape, 0.12, rng)
    return images


def clutter(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """Dead leaves as a camera would see them: related colours, lit from above, and often bent."""
    y, _ = axes(shape)
    base = _colours(count, shape, rng)
    variety = uniform_per_image(0, 1, count, rng).square().repeat(1, shape.channels, 1, 1)
    variety[:, :1] = uniform_per_image(0.4, 1, count, rng)
    images = base.expand(count, *shape).clone()
    for mask in patches(count, shape, 0.75, 1.2 * torch.arange(1, 25) ** -0.62, rng):
        images.lerp_(base.lerp(1.3 * _colours(count, shape, rng) - 0.15, variety), mask)
        images[:, :1].addcmul_(mask - mask.roll(1, 2), uniform_per_image(-0.05, 0.25, count, rng))
        images[:, :1].addcmul_(mask, y * uniform_per_image(-0.3, 0.2, count, rng))
    bent = uniform_per_image(0, 1, count, rng) < 0.6
    images = torch.where(bent, warp(images, rng, degrees=20, bend=0.12), images)
    images[:, :1] += _grain(count, shape, 0.12, rng)
    return images


def _colours(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    return uniform(0, 1, (count, shape.channels, 1, 1), rng)


def _grain(count: int, shape: ImageShape, strongest: float, rng: torch.Generator) -> Tensor:
    waves = fractal(count, shape._replace(channels=1), uniform_per_image(0.6, 2, count, rng), rng)
    return waves.mul_(strongest * uniform_per_image(0.1, 1, count, rng))
