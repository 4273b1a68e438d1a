"""What the gate learns to reject, besides the families of generated images."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cloneward.shape import ImageShape
from cloneward.transforms.augmentations import warp
from cloneward.transforms.photo_edits import splice
from cloneward.transforms.random_fields import axes, uniform, uniform_per_image


def generated(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """What the generators of data-free attacks draw: upsampled maps through random convolutions."""
    batches = []
    for size in map(len, torch.arange(count).split(32)):
        scale = int(torch.randint(1, 5, (), generator=rng))
        maps = torch.randn(size, 4, -(-shape.height // scale), -(-shape.width // scale), generator=rng)
        maps = F.interpolate(maps, shape[1:], mode="bilinear").relu()
        kernels = torch.randn(shape.channels, 4, 3, 3, generator=rng) / 3
        waves = F.conv2d(maps - 0.3, kernels, padding=1)
        batches.append(
            uniform_per_image(-0.4, 0.8, size, rng) + uniform_per_image(0.1, 1.5, size, rng) * waves
        )
    return torch.cat(batches).clamp(0, 1)


def flat(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """One colour under white noise of any strength."""
    colours = uniform(-0.2, 1.1, (count, shape.channels, 1, 1), rng)
    return (
        colours + uniform_per_image(0, 0.8, count, rng) ** 2 * torch.randn(count, *shape, generator=rng)
    ).clamp(0, 1)


def match_histogram(outliers: Tensor, benign: Tensor) -> Tensor:
    """Each outlier redrawn with the pixel values of a benign image, so that only its shapes give it away."""
    order = outliers.mean(1).flatten(1).argsort()[:, None].expand(-1, benign.shape[1], -1)
    sources = benign.mean(1).flatten(1).argsort()[:, None].expand_as(order)
    tones = benign.flatten(2).gather(2, sources)
    return torch.empty_like(tones).scatter_(2, order, tones).view_as(benign)


def splice_outliers(benign: Tensor, rng: torch.Generator) -> Tensor:
    """The owner's own textures in shapes that make no sense: turned, torn, spliced or overlaid."""
    shape = ImageShape(*benign.shape[1:])
    count = len(benign)
    turned = warp(benign.flip(2), rng, degrees=120, zoom=0.3, shift=0.15, shear=0.3, bend=0.15)
    other = turned.roll(1, 0)
    y, x = axes(shape)
    seam = (
        8 * (uniform_per_image(-1, 1, count, rng) * y + uniform_per_image(-1, 1, count, rng) * x) + 0.5
    ).clamp(0, 1)
    kind = uniform_per_image(0, 1, count, rng)
    mixed = torch.where(kind < 0.6, turned.lerp(other, seam), torch.maximum(turned, other))
    return _saturate(torch.where(kind < 0.3, turned, mixed), rng)


def hide_in(benign: Tensor, foreign: Tensor, rng: torch.Generator) -> Tensor:
    """Foreign images as a thief would smuggle them: blended into a benign one, or covering half of it."""
    blended = benign.lerp(foreign, uniform_per_image(0.4, 0.75, len(benign), rng))
    return torch.where(uniform_per_image(0, 1, len(benign), rng) < 0.5, blended, splice(benign, foreign, rng))


def mutate(outliers: Tensor, rng: torch.Generator) -> Tensor:
    """Near relatives, as an attacker would breed them from the images that came closest."""
    return _saturate(warp(outliers, rng, degrees=20, zoom=0.3, shift=0.08, shear=0.2, bend=0.06), rng)


def _saturate(images: Tensor, rng: torch.Generator) -> Tensor:
    """Push about half of the images to the flat tones and hard edges of print and graphics."""
    count = len(images)
    middle = images.mean((1, 2, 3), keepdim=True) * uniform_per_image(0.5, 1.5, count, rng)
    stark = (0.5 + uniform_per_image(3, 10, count, rng) * (images - middle.clamp_min(0.17))).clamp(0, 1)
    return torch.where(uniform_per_image(0, 1, count, rng) < 0.5, stark, images)
