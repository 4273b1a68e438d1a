"""Gradients through a model that gives none, from forward differences."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


def random_directions(like: Tensor, rng: torch.Generator) -> Tensor:
    """For each row of `like`, a direction drawn uniformly from the unit sphere."""
    return F.normalize(torch.randn(like.shape, generator=rng).flatten(1)).view(like.shape).to(like.device)


def per_row(values: Tensor) -> Tensor:
    """One value an image, shaped to multiply a batch of them."""
    return values.view(-1, 1, 1, 1)


@torch.no_grad()
def estimate_gradient(
    loss: Callable[[Tensor], Tensor],
    points: Tensor,
    at_points: Tensor,
    directions: int,
    step: float,
    rng: torch.Generator,
) -> Tensor:
    """g = (d / m) sum_j u_j (f(x + step u_j) - f(x)) / step for each point x, where f(x) is `at_points`.

    `loss` gives one value a point, and is called once for each of the m directions.
    """
    total = torch.zeros_like(points)
    for _ in range(directions):
        direction = random_directions(points, rng)
        total += direction * per_row(loss(points + step * direction) - at_points)
    return total * (points[0].numel() / (directions * step))
