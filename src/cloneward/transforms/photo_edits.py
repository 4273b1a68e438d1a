"""Strong random edits that make new photos from old ones."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from cloneward.shape import ImageShape
from cloneward.transforms.random_fields import axes, field, uniform, uniform_per_image


def random_crop(images: Tensor, rng: torch.Generator, zoom: float) -> Tensor:
    """A part of each image, enlarged by up to e ** zoom, a little stretched and turned, perhaps mirrored."""
    count = len(images)
    scale = (-zoom * uniform(-0.15, 1, (count, 1), rng)).exp()
    angle = (
        uniform(-1, 1, (count,), rng) ** 3 * math.radians(25)
        + (uniform(0, 1, (count,), rng) < 0.2) * math.pi / 2
    )
    stretch = uniform(-0.2, 0.2, (count,), rng).exp()
    mirror = uniform(-1, 1, (count,), rng).sign()
    turn = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(count, 2, 2)
    matrix = turn * (scale * torch.stack([mirror * stretch, 1 / stretch], 1))[:, None]
    offset = uniform(-1, 1, (count, 2), rng) * ((1 - scale).abs() + 0.1)
    grid = F.affine_grid(torch.cat([matrix, offset[..., None]], 2), list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def recolour(images: Tensor, rng: torch.Generator, strength: float) -> Tensor:
    """Change each image's hue, saturation, contrast and brightness."""
    count, channels = images.shape[:2]
    grey, same = torch.full((channels, channels), 1 / channels), torch.eye(channels)
    saturation, gain, offset = strength * uniform(-1, 1, (3, count, 1, 1), rng)
    hue = 0.25 * strength * torch.randn(count, channels, channels, generator=rng)
    matrix = (grey + (same * (0.5 * saturation).exp() + hue) @ (same - grey)) * (0.25 * gain).exp()
    return torch.baddbmm(0.08 * offset, matrix, images.flatten(2)).view_as(images).clamp_(0, 1)


def splice(images: Tensor, others: Tensor, rng: torch.Generator) -> Tensor:
    """Let about half of each image give way to another, along a random edge that is soft or sharp."""
    count = len(images)
    waves = field(count, ImageShape(1, *images.shape[2:]), uniform_per_image(1, 5, count, rng), rng)
    return images.lerp(others, (0.5 + 0.5 * waves * uniform_per_image(0, 3, count, rng).exp()).clamp_(0, 1))


def smuggle(carriers: Tensor, hidden: Tensor, share: float, rng: torch.Generator) -> Tensor:
    """Let another image make up about that share of each carrier: blended into it, or as a patch of it."""
    count = len(carriers)
    shares = (share * uniform_per_image(0.5, 1.5, count, rng)).clamp_max(1)
    reach = shares.sqrt()
    inside = [
        (along - (1 - reach) * uniform_per_image(-1, 1, count, rng)).abs() < reach
        for along in axes(ImageShape(*carriers.shape[1:]))
    ]
    is_patch = uniform_per_image(0, 1, count, rng) < 0.5
    return carriers.lerp(hidden, torch.where(is_patch, inside[0] & inside[1], shares))
