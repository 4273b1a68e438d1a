"""Random numbers laid out in space: the raw material of every family."""

import math

import torch
from torch import Tensor

from cloneward_runtime.shape import ImageShape


def uniform(low: float, high: float, size: tuple[int, ...], rng: torch.Generator) -> Tensor:
    """Draw numbers uniformly between `low` and `high`."""
    return torch.empty(size).uniform_(low, high, generator=rng)


def uniform_per_image(low: float, high: float, count: int, rng: torch.Generator) -> Tensor:
    """Draw one uniform number for each image, shaped to broadcast over a batch."""
    return uniform(low, high, (count, 1, 1, 1), rng)


def axes(shape: ImageShape) -> tuple[Tensor, Tensor]:
    """Return the pixels' centres down and across, within -1..1 and shaped to broadcast over a batch."""
    y, x = ((torch.arange(side) + 0.5) * (2 / side) - 1 for side in shape[1:])
    return y[:, None], x


def field(count: int, shape: ImageShape, detail: Tensor, rng: torch.Generator, waves: int = 10) -> Tensor:
    """Draw smooth Gaussian fields of variance about 1, with some `detail` half-waves across each."""
    frequency = torch.arange(waves, dtype=torch.float32)
    stretch = uniform_per_image(-0.4, 0.4, count, rng).exp()
    down = (1 + (frequency[:, None] / (detail * stretch)) ** 4).reciprocal()
    across = (1 + (frequency / (detail / stretch)) ** 4).reciprocal()
    return _sum_of_waves(down * across, shape, rng)


def fractal(count: int, shape: ImageShape, slope: Tensor, rng: torch.Generator) -> Tensor:
    """Draw fields of variance about 1 whose amplitude falls as frequency ** -slope, as in photos at 1."""
    frequency = torch.arange(min(max(shape.height, shape.width, 2), 24), dtype=torch.float32)
    radius = torch.hypot(frequency[:, None], frequency).clamp_min(1)
    return _sum_of_waves((-slope * radius.log()).exp().expand(count, 1, -1, -1), shape, rng)


def _sum_of_waves(amplitudes: Tensor, shape: ImageShape, rng: torch.Generator) -> Tensor:
    count, _, waves, _ = amplitudes.shape
    weights = torch.randn(count, shape.channels, waves, waves, generator=rng) * amplitudes
    weights[..., 0, 0] = 0
    weights /= weights.square().sum((2, 3), keepdim=True).sqrt() / 2 + 1e-8
    frequency, phase = torch.arange(waves)[:, None], uniform(0, math.tau, (2, waves, 1), rng)
    phase[:, 0] = math.pi / 4  # the constant wave gets the others' mean square
    y, x = axes(shape)
    down = torch.cos(frequency * y.T * math.pi / 2 + phase[0])
    across = torch.cos(frequency * x * math.pi / 2 + phase[1])
    return down.T @ (weights @ across)
