"""Small operations on rows of probabilities, all of which can be written as ONNX."""

import torch
from torch import Tensor

TINY = 1e-30
"""A floor for divisors and logarithms, above the denormal numbers that some runtimes flush to zero."""


def one_hot(chosen: Tensor, like: Tensor) -> Tensor:
    """Return rows shaped as `like`, each with a 1 at its chosen class."""
    return (torch.arange(like.shape[1], device=like.device) == chosen[:, None]).to(like.dtype)


def normalised(rows: Tensor) -> Tensor:
    """Scale each row to sum to 1."""
    return rows / rows.sum(1, keepdim=True)


def move_towards(rows: Tensor, goals: Tensor, budget: Tensor | float) -> Tensor:
    """Move each row straight towards its goal, by an l1 distance of at most `budget`."""
    distance = (goals - rows).abs().sum(1, keepdim=True)
    share = (budget / distance.clamp_min(TINY)).clamp_max(1)
    return (1 - share) * rows + share * goals
