"""The fixed, mild changes that honest users' images go through, by which a defense's cost is scored.

Lengths are given for a 32-pixel image and grow with the shorter side.
"""

import io
import math
from collections.abc import Callable, Mapping

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor


def blur(images: Tensor, rng: torch.Generator, sigma: float = 0.8) -> Tensor:
    """Blur images with a Gaussian that is by default about as wide as a 3x3 box."""

    def weights(side: int) -> Tensor:
        distances = (torch.arange(side) - torch.arange(side)[:, None]) / (sigma * _pixel(images))
        # Cut off, since the far tail would be denormal floats, which are slow.
        return (-0.5 * distances**2).masked_fill(distances.abs() > 4, -math.inf).softmax(1).to(images)

    return (weights(images.shape[2]) @ images @ weights(images.shape[3]).T).clamp(0, 1)


def noise(images: Tensor, rng: torch.Generator, sigma: float = 0.05) -> Tensor:
    """Add Gaussian noise to images."""
    return (images + sigma * torch.randn(images.shape, generator=rng).to(images)).clamp(0, 1)


def jpeg(images: Tensor, rng: torch.Generator, quality: int = 50) -> Tensor:
    """Send images on a round trip through the real JPEG codec."""
    pixels = images.mul(255).round().byte().cpu()
    colour = images.shape[1] == 3
    pictures = (pixels.permute(0, 2, 3, 1) if colour else pixels.flatten(0, 1)).contiguous().numpy()
    decoded = np.empty_like(pictures)
    for row, picture in enumerate(pictures):
        file = io.BytesIO()
        Image.fromarray(picture).save(file, "JPEG", quality=quality)
        decoded[row] = np.asarray(Image.open(file))
    pixels = torch.from_numpy(decoded)
    return (pixels.permute(0, 3, 1, 2).contiguous() if colour else pixels.view(images.shape)).to(images) / 255


def move(images: Tensor, rng: torch.Generator) -> Tensor:
    """Move each image by up to a sixteenth of its side, each way."""
    matrices = torch.eye(2, 3).repeat(len(images), 1, 1)
    matrices[:, :, 2] = (2 * torch.rand(len(images), 2, generator=rng) - 1) / 8
    return _resample(images, matrices)


def rotate(images: Tensor, rng: torch.Generator) -> Tensor:
    """Turn each image by up to 10 degrees either way."""
    angles = (2 * torch.rand(len(images), generator=rng) - 1) * math.radians(10)
    cos, sin, zero = angles.cos(), angles.sin(), torch.zeros_like(angles)
    aspect = images.shape[2] / images.shape[3]
    matrices = torch.stack([cos, -sin * aspect, zero, sin / aspect, cos, zero], 1)
    return _resample(images, matrices.view(-1, 2, 3))


def camera(images: Tensor, rng: torch.Generator) -> Tensor:
    """Give each image another white balance, exposure and tone curve."""

    def factor(spread: float, channels: int = 1) -> Tensor:
        return (spread * (2 * torch.rand(len(images), channels, 1, 1, generator=rng) - 1)).exp().to(images)

    return (images * factor(0.1, images.shape[1]) * factor(0.15)).clamp(0, 1) ** factor(0.25)


def _pixelate(images: Tensor, rng: torch.Generator) -> Tensor:
    """Blocks of 2x2."""
    height, width = images.shape[2:]
    block = round(2 * _pixel(images))
    coarse = F.avg_pool2d(images, (min(block, height), min(block, width)), ceil_mode=True)
    return coarse.repeat_interleave(block, 2).repeat_interleave(block, 3)[:, :, :height, :width]


def _occlude(images: Tensor, rng: torch.Generator) -> Tensor:
    """A grey patch, a fifth of each side, anywhere."""

    def span(side: int) -> Tensor:
        length = max(1, round(side / 5))
        offsets = torch.arange(side) - torch.randint(side - length + 1, (len(images), 1), generator=rng)
        return (offsets >= 0) & (offsets < length)

    patch = span(images.shape[2])[:, None, :, None] & span(images.shape[3])[:, None, None, :]
    return images.masked_fill(patch.to(images.device), 0.5)


def salt_and_pepper(images: Tensor, rng: torch.Generator, share: float = 0.01) -> Tensor:
    """Turn a share of each image's pixels black or white."""
    draws = torch.rand(len(images), 1, *images.shape[2:], generator=rng).to(images.device)
    return images.masked_fill(draws < share / 2, 0.0).masked_fill(draws > 1 - share / 2, 1.0)


def _shear(images: Tensor, rng: torch.Generator) -> Tensor:
    """Rows slide sideways, with a slope of up to 0.2."""
    matrices = torch.eye(2, 3).repeat(len(images), 1, 1)
    slopes = (2 * torch.rand(len(images), generator=rng) - 1) * 0.2
    matrices[:, 0, 1] = slopes * images.shape[2] / images.shape[3]
    return _resample(images, matrices)


def _pixel(images: Tensor) -> float:
    return max(1.0, min(images.shape[2:]) / 32)


def _resample(images: Tensor, matrices: Tensor) -> Tensor:
    grid = F.affine_grid(matrices.to(images), list(images.shape), align_corners=False)
    # This repeats the border. torch's own mode rounds differently, which would change seeded scores.
    edge = 1 - 1 / torch.tensor([images.shape[3], images.shape[2]]).to(grid)
    return F.grid_sample(images, grid.clamp(-edge, edge), align_corners=False).clamp(0, 1)


CORRUPTIONS: Mapping[str, Callable[[Tensor, torch.Generator], Tensor]] = {
    "blur": blur,
    "noise": noise,
    "jpeg": jpeg,
    "dim": lambda images, rng: images * 0.6,
    "move": move,
    "rotate": rotate,
    "salt-and-pepper": salt_and_pepper,
    "camera": camera,
    "pixelate": _pixelate,
    "occlude": _occlude,
    "haze": lambda images, rng: 0.9 * images**0.8 + 0.1,  # a gamma of 0.8 under a thin white veil
    "shear": _shear,
}

UNSEEN_CORRUPTIONS = ("pixelate", "occlude", "haze", "shear")
"""Kinds that no defense may train or calibrate on. They stand for the shifts that nobody foresaw."""
