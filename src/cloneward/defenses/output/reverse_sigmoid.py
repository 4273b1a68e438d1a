"""Lee, Edwards, Molloy and Su, "Defending Against Neural Network Model Stealing Attacks Using
Deceptive Perturbations", IEEE Security and Privacy Workshops 2019."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from cloneward.defenses.base import Guard, Model, TunableDefense
from cloneward.defenses.common.probabilities import TINY, normalised
from cloneward.options.audit import Treatment
from cloneward.targets.base import Target


def log_odds(rows: Tensor) -> Tensor:
    # Near 1, float32 keeps no digits of 1 - p, but the sum of the other classes has them all.
    large = rows > 0.75
    others = torch.where(large, (rows * ~large).sum(1, keepdim=True), 1 - rows)
    return rows.clamp_min(TINY).log() - others.clamp_min(TINY).log()


class ReverseSigmoidGuard(Guard):
    def __init__(self, strength: float, gamma: float) -> None:
        super().__init__(strength)
        self.gamma = gamma

    def forward(self, model: Model, images: Tensor, noise: Tensor) -> tuple[Tensor, None]:
        undefended = model(images)
        bend = torch.sigmoid(self.gamma * log_odds(undefended)) - 0.5
        return normalised(undefended - self.strength * bend), None


class ReverseSigmoid(TunableDefense):
    """Bend each probability along a reverse sigmoid, so that one answer fits several logits."""

    name: ClassVar[str] = "reverse-sigmoid"
    imitable = True
    typical_strength: ClassVar[float] = 0.2
    strongest: ClassVar[float] = 1.0

    strength: float | None = Field(None, ge=0, le=1)
    """The paper's beta: a class gains or loses up to half of it. Unset, it is solved for."""
    gamma: float = Field(0.2, gt=0)
    """The steepness of the sigmoid."""

    @property
    def invites(self) -> tuple[Treatment, ...]:
        return ("bayes", "ddae")

    def build(self, model: Target) -> Guard:
        return ReverseSigmoidGuard(self.initial_strength, self.gamma)
