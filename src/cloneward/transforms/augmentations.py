"""Random changes of geometry and tone, drawn anew for each image: `augment`, its presets and their parts."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from cloneward.transforms import corruptions
from cloneward.transforms.random_fields import axes, field, uniform, uniform_per_image
from cloneward_runtime.shape import ImageShape


def warp(
    images: Tensor,
    rng: torch.Generator,
    *,
    degrees: float = 15,
    zoom: float = 0.15,
    shift: float = 0.08,
    shear: float = 0.1,
    bend: float = 0,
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

    parts = matrix[..., None, None], offset, *axes(ImageShape(1, height, width))
    matrix, offset, y, x = (part.to(images.device, non_blocking=True) for part in parts)
    grid = (matrix[:, :, 0] * x + offset) + matrix[:, :, 1] * y
    if bend:
        knots = 2 * bend * uniform(-1, 1, (count, 2, 4, 4), rng).to(images.device)
        grid += F.interpolate(knots, (height, width), mode="bilinear", align_corners=True)
    # This repeats the border. torch's own mode rounds differently, which would change every seeded score.
    edge = torch.stack([x[-1], y[-1, 0]]).view(2, 1, 1)
    return F.grid_sample(images, grid.clamp(-edge, edge).permute(0, 2, 3, 1), align_corners=False)


def flip(images: Tensor, rng: torch.Generator) -> Tensor:
    """Mirror about half of the images from left to right."""
    mirrored = uniform_per_image(0, 1, len(images), rng).to(images.device) < 0.5
    return torch.where(mirrored, images.flip(3), images)


def gain_gamma_jitter(images: Tensor, rng: torch.Generator, strength: float = 0.3) -> Tensor:
    """Change each image's gain and gamma. Black stays black."""
    factors = (strength * uniform(-1, 1, (2, len(images), 1, 1, 1), rng)).exp()
    gain, gamma = factors.to(images.device, non_blocking=True)
    return (gain * images.clamp_min(0) ** gamma).clamp(0, 1)


def _shifted_crop(pixels: Tensor, rng: torch.Generator, mirror: bool) -> Tensor:
    """Cut each image from a copy padded by an eighth. It takes bytes as well as floats."""
    count, _, height, width = pixels.shape
    down, across = height // 8, width // 8
    rows = torch.arange(height) + torch.randint(2 * down + 1, (count, 1), generator=rng)
    columns = torch.arange(width) + torch.randint(2 * across + 1, (count, 1), generator=rng)
    if mirror:
        columns = torch.where(torch.rand(count, 1, generator=rng) < 0.5, columns.flip(1), columns)
    padded = F.pad(pixels, (across, across, down, down)).permute(0, 2, 3, 1)
    return padded[torch.arange(count)[:, None, None], rows[:, :, None], columns[:, None]].permute(0, 3, 1, 2)


def _weak(images: Tensor, rng: torch.Generator) -> Tensor:
    gain = uniform_per_image(0.6, 1, len(images), rng).to(images.device)
    noise = uniform_per_image(0, 0.05, len(images), rng) * torch.randn(images.shape, generator=rng)
    warped = warp(images, rng, degrees=8, zoom=0.05, shift=0.05, shear=0)
    return (gain * warped + noise.to(images.device)).clamp(0, 1)


def _benign(images: Tensor, rng: torch.Generator) -> Tensor:
    images = images.clone()

    def some(share: float) -> Tensor:
        return torch.randperm(len(images), generator=rng)[: max(1, round(share * len(images)))]

    rows = some(0.5)
    images[rows] = warp(images[rows], rng, degrees=12, zoom=0.05, shift=0.075, shear=0)
    rows = some(0.25)
    blurred = corruptions.blur(images[rows], rng, 1.0)
    images[rows] = images[rows].lerp(blurred, uniform_per_image(0.3, 1, len(rows), rng))
    rows = some(0.3)
    images[rows] *= uniform_per_image(0.45, 1, len(rows), rng)
    rows = some(0.25)
    sigma = uniform_per_image(0, 0.08, len(rows), rng)
    images[rows] += sigma * torch.randn(images[rows].shape, generator=rng)
    images.clamp_(0, 1)
    for share, change in ((0.1, _compress), (0.2, corruptions.camera), (0.1, corruptions.salt_and_pepper)):
        rows = some(share)
        images[rows] = change(images[rows], rng)
    return images


def _everyday(images: Tensor, rng: torch.Generator) -> Tensor:
    def between(low: float, high: float) -> float:
        return float(uniform(low, high, (), rng))

    shifts: list[Callable[[Tensor], Tensor]] = [
        lambda some: corruptions.blur(some, rng, between(0.15, 1)),
        lambda some: corruptions.noise(some, rng, between(0.02, 0.07)),
        lambda some: corruptions.jpeg(some, rng, int(between(25, 70))),
        lambda some: some * between(0.45, 0.85),
        lambda some: corruptions.move(some, rng),
        lambda some: corruptions.rotate(some, rng),
        lambda some: corruptions.salt_and_pepper(some, rng, between(0.002, 0.02)),
    ]
    images, recoloured = images.clone(), torch.rand(len(images), generator=rng) < 0.5
    images[recoloured] = corruptions.camera(images[recoloured], rng)
    kinds = torch.randint(len(shifts), (len(images),), generator=rng)
    for kind in kinds.unique():
        images[kinds == kind] = shifts[kind](images[kinds == kind])
    return images


def _compress(images: Tensor, rng: torch.Generator) -> Tensor:
    """JPEG at a random quality. The images go through the codec as one tall picture, which is quicker."""
    height, width = images.shape[2:]
    blocks = F.pad(images, (0, 0, 0, -height % 16), mode="replicate").transpose(0, 1)
    quality = int(torch.randint(30, 80, (), generator=rng))
    picture = corruptions.jpeg(blocks.reshape(1, len(blocks), -1, width), rng, quality)
    return picture.view_as(blocks).transpose(0, 1)[:, :, :height]


Change = tuple[Callable[..., Tensor], Mapping[str, float]]
"""A function of images and a generator, with the amounts that `strength` multiplies."""

PRESETS: Mapping[str, list[Change]] = {
    # The three choices of --augment, for training on labelled images.
    "none": [],
    "shift": [(partial(_shifted_crop, mirror=False), {})],
    "shift-flip": [(partial(_shifted_crop, mirror=True), {})],
    # Too slight to alter most labels.
    "slight": [
        (warp, {"degrees": 5, "zoom": 0.05, "shift": 0.025, "shear": 0.04}),
        (gain_gamma_jitter, {"strength": 0.2}),
    ],
    # New examples of the same class.
    "moderate": [
        (warp, {"degrees": 10, "zoom": 0.1, "shift": 0.04, "shear": 0.12, "bend": 0.05}),
        (gain_gamma_jitter, {"strength": 0.4}),
    ],
    # New queries, whose class does not matter.
    "strong": [
        (flip, {}),
        (warp, {"degrees": 30, "zoom": 0.25, "shift": 0.08, "shear": 0.1, "bend": 0.05}),
        (gain_gamma_jitter, {"strength": 0.3}),
    ],
    # A thief's guess at the changes that a model and its gate both ignore.
    "weak": [(_weak, {})],
    # Mixes of the corruptions that a defense may train on, and none of `UNSEEN_CORRUPTIONS`.
    "benign": [(_benign, {})],
    # One of those corruptions for each image, at a random strength, and often another camera.
    "everyday": [(_everyday, {})],
}


def augment(images: Tensor, preset: str, rng: torch.Generator, strength: float = 1) -> Tensor:
    """Apply the changes of one of `PRESETS` in turn."""
    for change, amounts in PRESETS[preset]:
        images = change(images, rng, **{name: amount * strength for name, amount in amounts.items()})
    return images


def random_crop(images: Tensor, rng: torch.Generator, zoom: float) -> Tensor:
    """Enlarge a part of each image by up to e ** zoom, a little stretched and turned, perhaps mirrored."""
    count = len(images)
    scale = (-zoom * uniform(-0.15, 1, (count, 1), rng)).exp()
    angle = uniform(-1, 1, (count,), rng) ** 3 * math.radians(25)
    angle += (uniform(0, 1, (count,), rng) < 0.2) * math.pi / 2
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
    reach, (y, x) = shares.sqrt(), axes(ImageShape(*carriers.shape[1:]))
    down, across = (along - (1 - reach) * uniform_per_image(-1, 1, count, rng) for along in (y, x))
    inside = (down.abs() < reach) & (across.abs() < reach)
    is_patch = uniform_per_image(0, 1, count, rng) < 0.5
    return carriers.lerp(hidden, torch.where(is_patch, inside, shares))
