"""The random baseline of Orekondy, Schiele and Fritz, "Prediction Poisoning", ICLR 2020."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from cloneward.defenses.base import Guard, Model, TunableDefense
from cloneward.defenses.common.probabilities import TINY, move_towards, normalised
from cloneward.targets.base import Target


def project_onto_l1_ball(rows: Tensor, radius: Tensor) -> Tensor:
    """The nearest point whose sum is at most `radius`, for rows with no negative entry."""
    counts = torch.arange(1, rows.shape[1] + 1, device=rows.device)
    excess = rows.sort(1, descending=True).values.cumsum(1) - radius
    return (rows - (excess / counts).amax(1, keepdim=True).clamp_min(0)).clamp_min(0)


class RandPGuard(Guard):
    def __init__(self, strength: float, classes: int, max_l1: float) -> None:
        super().__init__(strength)
        self.noise_size, self.max_l1 = classes, max_l1

    def forward(self, model: Model, images: Tensor, noise: Tensor) -> tuple[Tensor, None]:
        undefended = model(images)
        shift = project_onto_l1_ball(2 * self.strength * noise, self.strength * self.noise_size)
        # sigmoid(logit(p) + shift), in a form that stays finite at p = 0 and p = 1.
        noisy = undefended / (undefended + (1 - undefended).clamp_min(0) * torch.exp(-shift)).clamp_min(TINY)
        return move_towards(undefended, normalised(noisy), self.max_l1), None


class RandP(TunableDefense):
    """Add fresh random noise to each class's log-odds."""

    name: ClassVar[str] = "randp"
    imitable = True
    typical_strength: ClassVar[float] = 1.0
    strongest: ClassVar[float] = 16.0

    strength: float | None = Field(None, ge=0, le=30)
    """The mean noise on one class's log-odds. Unset, it is solved for."""
    max_l1: float = Field(2.0, gt=0, le=2)
    """The most that one answer may differ from the model's, in l1. At 2 there is no limit."""

    def build(self, model: Target) -> Guard:
        return RandPGuard(self.initial_strength, model.classes, self.max_l1)

    def l1_bound(self, strength: float) -> float:
        return self.max_l1
