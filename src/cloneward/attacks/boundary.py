"""Finding and leaving a decision boundary with labels alone: equations 14 to 16 of MeCo's appendix."""

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from cloneward.targets.oracle import Oracle


def coarse_noise(like: Tensor, grid: int, rng: Generator) -> Tensor:
    """Draw Gaussian noise for each image on at most `grid` cells a side, and enlarge it. 0 is per pixel."""
    count, channels, *sides = like.shape
    cells = [min(side, grid or side) for side in sides]
    noise = torch.randn(count, channels, *cells, generator=rng).to(like.device, non_blocking=True)
    return noise if cells == sides else F.interpolate(noise, sides, mode="bilinear")


def per_row(values: Tensor) -> Tensor:
    """Reshape one value for each image so that it multiplies a batch of them."""
    return values.view(-1, 1, 1, 1)


def unit(directions: Tensor) -> Tensor:
    """Scale each row to length 1."""
    return F.normalize(directions.flatten(1)).view(directions.shape)


def signs(oracle: Oracle, images: Tensor, labels: Tensor) -> Tensor:
    """Return +1 for each image that gets its label and -1 for the others (equation 16), at one query each."""
    return torch.where(oracle.query(images).argmax(1) == labels, 1.0, -1.0)


def bisect(oracle: Oracle, inside: Tensor, outside: Tensor, labels: Tensor, halvings: int) -> Tensor:
    """Find where each label is lost on the line from `inside` to `outside`, at `halvings` queries each."""
    for _ in range(halvings):
        middle = (inside + outside) / 2
        kept = per_row(signs(oracle, middle, labels) > 0)
        inside, outside = middle.where(kept, inside), outside.where(kept, middle)
    return (inside + outside) / 2


def boundary_gradient(
    oracle: Oracle, points: Tensor, labels: Tensor, probes: int, radius: float, rng: Generator, grid: int = 0
) -> Tensor:
    """Find the way from boundary points to their labels' side (equation 15), at `probes` queries each."""
    total = torch.zeros_like(points)
    for _ in range(probes):
        direction = unit(coarse_noise(points, grid, rng))
        total += per_row(signs(oracle, points + radius * direction, labels)) * direction
    return total / probes


def step_away(oracle: Oracle, images: Tensor, labels: Tensor, gradient: Tensor, length: float) -> Tensor:
    """Move each image along its gradient unless that changes its label (equation 14), at one query each."""
    moved = (images + length * unit(gradient)).clamp(0, 1)
    return moved.where(per_row(signs(oracle, moved, labels) > 0), images)
