"""Generated images that no defense may be fitted on. They stand for the kinds that nobody foresaw."""

import string

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from cloneward.randomness import draw_seed
from cloneward.transforms.random_fields import axes, uniform, uniform_per_image
from cloneward_runtime.shape import ImageShape


def _cells(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """Voronoi cells of random colours, each darker towards its edge."""
    y, x = axes(shape)
    images = []
    for seeds in torch.randint(3, 40, (count,), generator=rng).tolist():
        down, across = uniform(-1, 1, (2, seeds, 1, 1), rng)
        distances, nearest = torch.hypot(y - down, x - across).min(0)
        colours = uniform(0, 1, (shape.channels, seeds), rng).lerp(uniform(0, 1, (seeds,), rng), 0.5)
        images.append(colours[:, nearest] * (1.2 - uniform(0, 2, (), rng) * distances))
    return torch.stack(images).clamp(0, 1)


def _glyphs(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """One large letter or many small ones, turned a little, on a plain ground."""
    numbers, side = np.random.default_rng(draw_seed(rng)), 128
    masks = []
    for _ in range(count):
        mask, letters = Image.new("L", (side, side)), int(numbers.choice([1, 1, 3, 12]))
        font = ImageFont.load_default(side / letters**0.5)
        for _ in range(letters):
            place = side / 2 + numbers.uniform(-1, 1, 2) * side * (0.05 if letters == 1 else 0.45)
            letter = numbers.choice(list(string.ascii_letters))
            ImageDraw.Draw(mask).text(tuple(place), letter, 255, font, "mm")
        masks.append(np.asarray(mask.rotate(numbers.normal(0, 15), Image.Resampling.BILINEAR)))
    ink = torch.from_numpy(np.stack(masks))[:, None] / 255
    ink = F.interpolate(ink, shape[1:], mode="bilinear", antialias=True)
    dark, light = (uniform(0, 1, (count, shape.channels, 1, 1), rng) ** power for power in (4, 0.25))
    return dark.lerp(light, torch.where(uniform_per_image(0, 1, count, rng) < 0.5, ink, 1 - ink)).clamp(0, 1)


def _swirls(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """A random network of sines, from each pixel's place to its colour."""
    values = torch.stack(torch.broadcast_tensors(*axes(shape))).flatten(1).expand(count, -1, -1)
    for width in (6, 6, shape.channels):
        gain = uniform(0.5, 2, (count, 1, 1), rng)
        weights = gain * torch.randn(count, width, values.shape[1], generator=rng)
        values = (weights @ values + torch.randn(count, width, 1, generator=rng)).sin()
    return (0.5 + 0.25 * (values + values.mean(1, keepdim=True))).view(count, *shape)


def _static(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """Uniform noise, in single pixels or in blocks."""
    images = []
    for block in (2 ** torch.randint(4, (count,), generator=rng)).tolist():
        noise = torch.rand(shape.channels, -(-shape.height // block), -(-shape.width // block), generator=rng)
        blocks = noise.repeat_interleave(block, 1).repeat_interleave(block, 2)
        images.append(blocks[:, : shape.height, : shape.width])
    return torch.stack(images)


UNSEEN_FAMILIES = {"cells": _cells, "glyphs": _glyphs, "swirls": _swirls, "static": _static}
