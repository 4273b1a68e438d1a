"""Defenses that change an answer by a fixed rule: they say less, add noise or flatten it.

The random baseline of Orekondy, Schiele and Fritz, "Prediction Poisoning", ICLR 2020.

Lee, Edwards, Molloy and Su, "Defending Against Neural Network Model Stealing Attacks Using
Deceptive Perturbations", IEEE Security and Privacy Workshops 2019.
"""

from collections.abc import Callable
from functools import partial

import torch
from pydantic import Field
from torch import Tensor

from cloneward.defenses.base import Defense, Guard, Model, TunableDefense
from cloneward.defenses.common.probabilities import TINY, move_towards, normalised
from cloneward.targets.base import Target
from cloneward.targets.oracle import top_label


class RuleGuard(Guard):
    """It serves a fixed function of the model's answer, the strength and the noise."""

    def __init__(self, rule: Callable[..., Tensor], strength: float = 0.0, noise_size: int = 0) -> None:
        super().__init__(strength)
        self.rule, self.noise_size = rule, noise_size

    def forward(self, model: Model, images: Tensor, noise: Tensor) -> tuple[Tensor, None]:
        return self.rule(model(images), self.strength, noise), None


class Truncation(Defense):
    """A truncation only cuts digits or classes from the model's answer."""

    imitable = True
    truncates = True
    keeps_top_class = True

    def truncate(self, rows: Tensor) -> Tensor:
        """Cut the rows down. This keeps only the top class, and a subclass may keep more."""
        return top_label(rows)

    @property
    def leaves_only_labels(self) -> bool:
        return bool(self.truncate(torch.tensor([[0.6, 0.4]])).max() == 1)

    def build(self, model: Target) -> Guard:
        return RuleGuard(partial(self._rule, model.threshold if self.leaves_only_labels else None))

    def _rule(self, threshold: float | None, rows: Tensor, strength: Tensor, noise: Tensor) -> Tensor:
        return top_label(rows, threshold) if threshold else self.truncate(rows)


class LabelOnly(Truncation):
    """Answer with the top class and no probabilities."""

    name = "label-only"


class TopK(Truncation):
    """Answer with the k likeliest classes, rescaled to sum to 1."""

    name = "top-k"

    k: int = Field(3, ge=1)
    """How many classes an answer names."""

    def truncate(self, rows: Tensor) -> Tensor:
        # Among tied classes, topk need not pick the one that argmax does.
        kept = (rows + top_label(rows)).topk(min(self.k, rows.shape[1])).indices
        return normalised(torch.zeros_like(rows).scatter(1, kept, rows.gather(1, kept)))


class Round(Truncation):
    """Round the probabilities to a few decimals, then rescale them to sum to 1."""

    name = "round"

    decimals: int = Field(1, ge=0, le=6)
    """How many digits are kept after the point."""

    def truncate(self, rows: Tensor) -> Tensor:
        rounded = (rows * 10**self.decimals).round() / 10**self.decimals
        # Rounding can tie the top class with another, or leave a row of zeros.
        tied = (rounded == rounded.amax(1, keepdim=True)).sum(1, keepdim=True) > 1
        return normalised(rounded + 1e-5 * tied * top_label(rows))


def project_onto_l1_ball(rows: Tensor, radius: Tensor) -> Tensor:
    """Return the nearest point whose sum is at most `radius`, for rows with no negative entry."""
    counts = torch.arange(1, rows.shape[1] + 1, device=rows.device)
    excess = rows.sort(1, descending=True).values.cumsum(1) - radius
    return (rows - (excess / counts).amax(1, keepdim=True).clamp_min(0)).clamp_min(0)


class RandP(TunableDefense):
    """Add fresh random noise to each class's log-odds."""

    name = "randp"
    imitable = True
    typical_strength = 1.0
    strongest = 16.0

    strength: float | None = Field(None, ge=0, le=30)
    """The mean noise on one class's log-odds. Unset, it is solved for."""
    max_l1: float = Field(2.0, gt=0, le=2)
    """The most that one answer may differ from the model's, in l1. At 2 there is no limit."""

    def build(self, model: Target) -> Guard:
        return RuleGuard(self._rule, self.initial_strength, noise_size=model.classes)

    def _rule(self, rows: Tensor, strength: Tensor, noise: Tensor) -> Tensor:
        shift = project_onto_l1_ball(2 * strength * noise, strength * rows.shape[1])
        # sigmoid(logit(p) + shift), in a form that stays finite at p = 0 and p = 1.
        noisy = rows / (rows + (1 - rows).clamp_min(0) * torch.exp(-shift)).clamp_min(TINY)
        return move_towards(rows, normalised(noisy), self.max_l1)


def log_odds(rows: Tensor) -> Tensor:
    # Near 1, float32 keeps no digits of 1 - p, but the sum of the other classes has them all.
    large = rows > 0.75
    others = torch.where(large, (rows * ~large).sum(1, keepdim=True), 1 - rows)
    return rows.clamp_min(TINY).log() - others.clamp_min(TINY).log()


class ReverseSigmoid(TunableDefense):
    """Bend each probability along a reverse sigmoid, so that one answer fits several logits."""

    name = "reverse-sigmoid"
    imitable = True
    invites = ("bayes", "ddae")
    typical_strength = 0.2
    strongest = 1.0

    strength: float | None = Field(None, ge=0, le=1)
    """The paper's beta: a class gains or loses up to half of it. Unset, it is solved for."""
    gamma: float = Field(0.2, gt=0)
    """The steepness of the sigmoid."""

    def build(self, model: Target) -> Guard:
        return RuleGuard(self._rule, self.initial_strength)

    def _rule(self, rows: Tensor, strength: Tensor, noise: Tensor) -> Tensor:
        return normalised(rows - strength * (torch.sigmoid(self.gamma * log_odds(rows)) - 0.5))
