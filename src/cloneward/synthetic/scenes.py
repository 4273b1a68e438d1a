"""Generated images with the statistics of photographs: shaded, textured objects on a ground.

They extend the dead leaves model, as in Baradad et al., "Learning to See by Looking at Noise" (2021).
"""

import colorsys
import math
import string
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageDraw, ImageFilter, ImageFont
from torch import Tensor

from cloneward.randomness import draw_seed
from cloneward_runtime.shape import ImageShape

Plane = NDArray[np.floating]
_Kind = Callable[[Generator], Plane]
PATTERN_SIDE = 256
_VARIANTS = 16
Colour = tuple[int, ...]
SIDE = 224
_SMOOTH = Image.Resampling.BILINEAR


def draw_scenes(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """Draw images of shaded, textured objects on a ground, as float32 NCHW in 0..1."""
    numbers = np.random.default_rng(draw_seed(rng))
    pixels = np.empty((count, shape.height, shape.width, shape.channels), np.uint8)
    for row in range(count):
        image = _scene(numbers).resize((shape.width, shape.height), _SMOOTH)
        pixels[row] = np.atleast_3d(np.asarray(image.convert("L") if shape.channels == 1 else image))
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255


def _scene(rng: Generator) -> Image.Image:
    palette = [_colour(rng) for _ in range(3)]
    layout = rng.choice(["surface", "object", "heap", "clutter"], p=[0.1, 0.35, 0.35, 0.2])
    if layout == "surface":
        return _surface((SIDE, SIDE), palette, rng)
    image = _backdrop(rng)
    if layout == "object":
        thing = _object(SIDE * rng.uniform(0.6, 1.1), palette, rng)
        _place(image, _turned(thing, rng), rng.normal(SIDE / 2, SIDE / 12, 2))
    elif layout == "heap":
        size = SIDE * _log_uniform(0.12, 0.55, rng)
        thing = _object(size, palette, rng)
        poses = [_turned(thing, rng) for _ in range(3)]
        for _ in range(min(120, int(_log_uniform(1, 4, rng) * (SIDE / size) ** 2))):
            _place(image, poses[rng.integers(3)], rng.uniform(0, SIDE, 2))
    else:
        for rank in range(1, int(rng.integers(4, 10))):
            thing = _object(0.8 * SIDE / rank**0.7, [_colour(rng), *palette[:2]], rng)
            for _ in range(rank):
                _place(image, thing, rng.uniform(0, SIDE, 2))
    return image.filter(ImageFilter.BoxBlur(rng.uniform(0.1, 0.8)))


def _colour(rng: Generator) -> Colour:
    """Often grey, and more often warm than cold, as the world is."""
    hue = rng.random() if rng.random() < 0.5 else rng.normal(0.1, 0.1) % 1
    saturation = rng.uniform(0, 0.15) if rng.random() < 0.3 else rng.uniform(0.15, 1)
    return tuple(int(255 * value) for value in colorsys.hsv_to_rgb(hue, saturation, rng.random() ** 0.5))


def _backdrop(rng: Generator) -> Image.Image:
    if rng.random() < 0.5:
        return _surface((SIDE, SIDE), [_colour(rng) for _ in range(3)], rng)
    corners = 255 * rng.random() ** 0.5 + rng.normal(0, 15, (2, 2, 1)) + rng.normal(0, 8, 3)
    return Image.fromarray(corners.clip(0, 255).astype(np.uint8)).resize((SIDE, SIDE), _SMOOTH)


def _surface(size: tuple[int, int], palette: list[Colour], rng: Generator) -> Image.Image:
    """The first colour, under a pattern in another, and sometimes printed with panels and letters."""
    image = Image.new("RGB", size, palette[0])
    other = palette[1] if rng.random() < 0.5 else (255 * int(rng.integers(2)),) * 3
    strength = rng.random()
    mixed = tuple(int(a + strength * (b - a)) for a, b in zip(palette[0], other, strict=True))
    image.paste(mixed, None, _pattern(size, rng))
    if rng.random() < 0.35:
        pen = ImageDraw.Draw(image)
        for _ in range(rng.integers(1, 6)):
            box = np.sort(rng.uniform(-0.3, 1.3, (2, 2)), 0) * size
            colour = palette[rng.integers(3)] if rng.random() < 0.7 else (240, 240, 240)
            (pen.rectangle if rng.random() < 0.6 else pen.ellipse)(box.ravel().tolist(), colour)
        image.paste(palette[2], None, _pattern(size, rng, _lettering))
    return image


def _object(length: float, palette: list[Colour], rng: Generator) -> Image.Image:
    """A ball, a rod, a box or a lump, lit from one side. It is RGBA, and may be see-through."""
    size = max(4, int(length * (1 if rng.random() < 0.3 else rng.uniform(0.25, 1)))), int(length)
    # Shape and light are smooth, so they are worked out on a coarse grid.
    y, x = np.ogrid[-1.1:1.1:48j, -1.1:1.1:48j]
    bent = x + rng.uniform(-0.7, 0.7) ** 3 * (2 * y**2 - 1)
    x = bent * (1 + rng.uniform(-0.8, 0.8) ** 3 * np.tanh(3 * y))
    power = 2 if rng.random() < 0.55 else _log_uniform(2, 30, rng)
    radius = (np.abs(x) ** power + np.abs(y) ** power) ** (1 / power)
    bumps = rng.uniform(0, 0.7) ** 2 * np.asarray(_pattern((6, 6), rng).resize((48, 48), _SMOOTH)) / 255
    inside = 1 - radius - bumps
    light = rng.normal(0, 0.3, 2)
    distance = np.hypot(x - light[0], (y - light[1]) * 2 / power)
    shade = 1.1 - rng.uniform(0.1, 0.5) * distance**2 - rng.uniform(0, 0.4) * radius**4
    gloss = rng.uniform(-0.5, 1) * np.exp(-((distance / rng.uniform(0.08, 0.35)) ** 2))

    def enlarged(values: Plane) -> Image.Image:
        return Image.fromarray((255 * values).clip(0, 255).astype(np.uint8)).resize(size, _SMOOTH)

    image = ImageChops.multiply(_surface(size, palette, rng), enlarged(shade).convert("RGB"))
    image.paste((255, 255, 255), None, enlarged(gloss))
    opacity = 1 if rng.random() < 0.85 else rng.uniform(0.3, 0.8)
    edge = np.clip((np.arange(256) - 128) * length / 500 + 0.5, 0, 1)
    image.putalpha(enlarged(0.5 + inside).point((255 * opacity * edge).astype(int).tolist()))
    return image


def _turned(thing: Image.Image, rng: Generator) -> Image.Image:
    degrees = rng.normal(0, 8) if rng.random() < 0.4 else rng.uniform(0, 360)
    return thing.rotate(degrees, expand=True)


def _place(image: Image.Image, thing: Image.Image, centre: Plane) -> None:
    left, top = int(centre[0] - thing.width / 2), int(centre[1] - thing.height / 2)
    image.paste(thing, (left, top), thing)


def _pattern(size: tuple[int, int], rng: Generator, kind: _Kind | None = None) -> Image.Image:
    """A random piece of a pattern. Patterns are made once, since cutting one is far quicker."""
    number = _KINDS.index(kind) if kind else int(rng.integers(len(_KINDS)))
    whole = _whole_pattern(number, int(rng.integers(_VARIANTS)))
    scale = min(_log_uniform(0.6, 2, rng), PATTERN_SIDE / max(size))
    width, height = (max(1, int(side * scale)) for side in size)
    left, top = (int(rng.integers(PATTERN_SIDE - side + 1)) for side in (width, height))
    piece = whole.transpose(Image.Transpose(int(rng.integers(7)))) if rng.random() < 0.4 else whole
    return piece.resize(size, Image.Resampling.BILINEAR, (left, top, left + width, top + height))


@cache
def _whole_pattern(kind: int, variant: int) -> Image.Image:
    values = _KINDS[kind](np.random.default_rng([kind, variant]))
    low, high = np.quantile(values[::4, ::4], [0.005, 0.995])
    return Image.fromarray((255 * (values - low) / (high - low + 1e-9)).clip(0, 255).astype(np.uint8))


def _log_uniform(low: float, high: float, rng: Generator) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _fractal(rng: Generator, slope: float | None = None, stretch: float = 1) -> Plane:
    """Noise of variance 1 whose amplitude falls as frequency ** -slope. Photographs have slope 1."""
    frequency = np.hypot(stretch * np.fft.fftfreq(PATTERN_SIDE)[:, None], np.fft.rfftfreq(PATTERN_SIDE))
    white = np.fft.rfft2(rng.standard_normal((PATTERN_SIDE, PATTERN_SIDE)))
    field = np.fft.irfft2(white * frequency.clip(1 / PATTERN_SIDE) ** -(slope or rng.uniform(0.6, 1.8)))
    return (field - field.mean()) / field.std()


def _fibres(rng: Generator) -> Plane:
    return _fractal(rng, stretch=_log_uniform(4, 30, rng))


def _spots(rng: Generator) -> Plane:
    return np.tanh(4 * (_fractal(rng) - rng.uniform(0, 1.5)))


def _stripes(rng: Generator) -> Plane:
    """Straight or wavy, and sometimes crossed into a mesh."""
    straight = np.arange(PATTERN_SIDE) * _log_uniform(0.1, 1.2, rng)
    phase = straight + rng.uniform(-4, 4) ** 3 / 10 * _fractal(rng, 2.5)
    return np.tanh(_log_uniform(1, 6, rng) * np.maximum(np.sin(phase), np.sin(phase.T) - 2 * rng.integers(2)))


def _creases(rng: Generator) -> Plane:
    """A crumpled sheet, lit from one side."""
    slope = rng.uniform(2, 2.8)
    return np.gradient(sum(rng.normal() * np.abs(_fractal(rng, slope) + rng.normal()) for _ in range(4)))[0]


def _scratches(rng: Generator) -> Plane:
    image = Image.new("L", (PATTERN_SIDE, PATTERN_SIDE))
    pen, step = ImageDraw.Draw(image), _log_uniform(3, 40, rng)
    for _ in range(int(_log_uniform(8, 200, rng))):
        moves = rng.normal(0, step, 2) + rng.normal(0, step / 2, (6, 2))
        path = rng.uniform(0, PATTERN_SIDE, 2) + moves.cumsum(0)
        pen.line(path.ravel().tolist(), int(rng.integers(100, 256)), int(rng.integers(1, 4)))
    return np.asarray(image, float)


def _lettering(rng: Generator) -> Plane:
    """Lines of random letters, in a few sizes."""
    image, top = Image.new("L", (PATTERN_SIDE, PATTERN_SIDE)), 0.0
    pen, usual = ImageDraw.Draw(image), _log_uniform(10, 50, rng)
    while top < PATTERN_SIDE:
        size = usual * _log_uniform(0.5, 1.8, rng)
        length = int(rng.uniform(1, 2) * PATTERN_SIDE / size)
        letters = "".join(rng.choice(list(string.ascii_letters + 10 * " "), length))
        font = ImageFont.load_default(size)
        pen.text((rng.uniform(0, 50), top), letters, 255, font, stroke_width=int(size * rng.random() / 20))
        top += size * rng.uniform(1, 1.8)
    return np.asarray(image, float)


_KINDS: list[_Kind] = [_fractal, _fibres, _spots, _stripes, _creases, _scratches, _lettering]
