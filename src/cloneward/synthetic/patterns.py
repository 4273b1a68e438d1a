"""Grey patterns with detail down to one pixel, from which the surfaces of generated scenes are cut."""

import math
import string
from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

Plane = NDArray[np.floating]
SIDE = 256
_VARIANTS = 16


def log_uniform(low: float, high: float, rng: Generator) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def fractal(rng: Generator, slope: float | None = None, stretch: float = 1) -> Plane:
    """Noise of variance 1 whose amplitude falls as frequency ** -slope. Photographs have slope 1."""
    frequency = np.hypot(stretch * np.fft.fftfreq(SIDE)[:, None], np.fft.rfftfreq(SIDE)).clip(1 / SIDE)
    spectrum = np.fft.rfft2(rng.standard_normal((SIDE, SIDE))) * frequency ** -(
        slope or rng.uniform(0.6, 1.8)
    )
    field = np.fft.irfft2(spectrum)
    return (field - field.mean()) / field.std()


def fibres(rng: Generator) -> Plane:
    return fractal(rng, stretch=log_uniform(4, 30, rng))


def spots(rng: Generator) -> Plane:
    return np.tanh(4 * (fractal(rng) - rng.uniform(0, 1.5)))


def stripes(rng: Generator) -> Plane:
    """Straight or wavy, and sometimes crossed into a mesh."""
    phase = np.arange(SIDE) * log_uniform(0.1, 1.2, rng) + rng.uniform(-4, 4) ** 3 / 10 * fractal(rng, 2.5)
    return np.tanh(log_uniform(1, 6, rng) * np.maximum(np.sin(phase), np.sin(phase.T) - 2 * rng.integers(2)))


def creases(rng: Generator) -> Plane:
    """A crumpled sheet, lit from one side."""
    slope = rng.uniform(2, 2.8)
    return np.gradient(sum(rng.normal() * np.abs(fractal(rng, slope) + rng.normal()) for _ in range(4)))[0]


def scratches(rng: Generator) -> Plane:
    image = Image.new("L", (SIDE, SIDE))
    pen, step = ImageDraw.Draw(image), log_uniform(3, 40, rng)
    for _ in range(int(log_uniform(8, 200, rng))):
        moves = rng.normal(0, step, 2) + rng.normal(0, step / 2, (6, 2))
        path = rng.uniform(0, SIDE, 2) + moves.cumsum(0)
        pen.line(path.ravel().tolist(), int(rng.integers(100, 256)), int(rng.integers(1, 4)))
    return np.asarray(image, float)


def lettering(rng: Generator) -> Plane:
    """Lines of random letters, in a few sizes."""
    image, top = Image.new("L", (SIDE, SIDE)), 0.0
    pen, usual = ImageDraw.Draw(image), log_uniform(10, 50, rng)
    while top < SIDE:
        size = usual * log_uniform(0.5, 1.8, rng)
        letters = "".join(
            rng.choice(list(string.ascii_letters + 10 * " "), int(rng.uniform(1, 2) * SIDE / size))
        )
        font = ImageFont.load_default(size)
        pen.text((rng.uniform(0, 50), top), letters, 255, font, stroke_width=int(size * rng.random() / 20))
        top += size * rng.uniform(1, 1.8)
    return np.asarray(image, float)


KINDS: tuple[Callable[[Generator], Plane], ...] = (
    *(fractal, fibres, spots, stripes),
    *(creases, scratches, lettering),
)


@cache
def _pattern(kind: int, variant: int) -> Image.Image:
    values = KINDS[kind](np.random.default_rng([kind, variant]))
    low, high = np.quantile(values[::4, ::4], [0.005, 0.995])
    return Image.fromarray((255 * (values - low) / (high - low + 1e-9)).clip(0, 255).astype(np.uint8))


def pattern(
    size: tuple[int, int], rng: Generator, kind: Callable[[Generator], Plane] | None = None
) -> Image.Image:
    """A random piece of a pattern. Patterns are made once, since cutting one is far quicker."""
    whole = _pattern(
        KINDS.index(kind) if kind else int(rng.integers(len(KINDS))), int(rng.integers(_VARIANTS))
    )
    scale = min(log_uniform(0.6, 2, rng), SIDE / max(size))
    width, height = (max(1, int(side * scale)) for side in size)
    left, top = (int(rng.integers(SIDE - side + 1)) for side in (width, height))
    piece = whole.transpose(Image.Transpose(int(rng.integers(7)))) if rng.random() < 0.4 else whole
    return piece.resize(size, Image.Resampling.BILINEAR, (left, top, left + width, top + height))
