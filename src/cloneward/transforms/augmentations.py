"""Random changes of geometry and tone, drawn anew for each image of a batch on any device."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from cloneward.transforms.random_fields import axis, uniform, uniform_per_image

Padding = Literal["zeros", "border", "reflection"]


def warp(
    images: Tensor,
    rng: torch.Generator,
    *,
    degrees: float = 15,
    zoom: float = 0.15,
    shift: float = 0.08,
    shear: float = 0.1,
    bend: float = 0,
    padding: Padding = "border",
) -> Tensor:
    """Turn, scale, move, shear and bend each image by up to these amounts.

    `shift` and `bend` are fractions of the side. `shear` also changes the ratio of the sides.
    """
    count, _, height, width = images.shape
    angle = uniform(-1, 1, (count,), rng) * math.radians(degrees)
    # Coordinates run over -1..1 on both axes, so a true turn has to allow for the ratio of the sides.
    cos, sin, ratio = angle.cos(), angle.sin(), height / width
    turn = torch.stack([cos, -sin * ratio, sin / ratio, cos], 1).view(count, 2, 2)
    matrix = turn @ (torch.eye(2) + shear * uniform(-1, 1, (count, 2, 2), rng))
    matrix *= (zoom * uniform(-1, 1, (count, 1, 1), rng)).exp()
    offset = 2 * shift * uniform(-1, 1, (count, 2, 1, 1), rng)

    matrix, offset = matrix.to(images.device)[..., None, None], offset.to(images.device)
    y, x = axis(height).to(images.device)[:, None], axis(width).to(images.device)
    grid = (matrix[:, :, 0] * x + offset) + matrix[:, :, 1] * y
    if bend:
        knots = 2 * bend * uniform(-1, 1, (count, 2, 4, 4), rng).to(images.device)
        grid += F.interpolate(knots, (height, width), mode="bilinear", align_corners=True)
    if padding == "border":  # torch's own mode rounds differently, which would change every seeded score
        edge = torch.stack([x[-1], y[-1, 0]]).view(2, 1, 1)
        grid, padding = grid.clamp(-edge, edge), "zeros"
    return F.grid_sample(images, grid.permute(0, 2, 3, 1), padding_mode=padding, align_corners=False)


def flip(images: Tensor, rng: torch.Generator, share: float = 0.5) -> Tensor:
    """Mirror about this share of the images from left to right."""
    return torch.where(
        uniform_per_image(0, 1, len(images), rng).to(images.device) < share, images.flip(3), images
    )


def gain_gamma_jitter(images: Tensor, rng: torch.Generator, strength: float = 0.3) -> Tensor:
    """Change each image's gain and gamma. Black stays black."""
    gain, gamma = (strength * uniform(-1, 1, (2, len(images), 1, 1, 1), rng)).exp().to(images.device)
    return (gain * images.clamp_min(0) ** gamma).clamp(0, 1)
