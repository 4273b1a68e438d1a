"""Solve for the strongest setting of a defense that benign users can afford."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cloneward.data.images import Images
from cloneward.defenses.base import WholeModel
from cloneward.defenses.hardened import Hardened
from cloneward.progress import Progress, silent
from cloneward.randomness import generator
from cloneward.targets.base import Answers

_HALVINGS = 9
_MARGIN = 1.28
"""Standard errors kept in hand, so that the limit holds on new images about nine times in ten."""


@dataclass(frozen=True)
class Calibration:
    strength: float
    drop: float
    """Points of accuracy lost on the validation images. Without labels, points of agreement."""
    within_limit: bool


class _Cost:
    """The validation loss of one guard as a function of its strength, always with the same noise."""

    def __init__(self, hardened: Hardened, validation: Images) -> None:
        self._hardened, self._validation = hardened, validation
        self._device = hardened.guard.strength.device
        self._undefended = [
            hardened.original.answer(batch.to(self._device)) for batch in validation.batches()
        ]
        predicted = torch.cat([answers.probabilities for answers in self._undefended]).argmax(1).cpu()
        self._expected = predicted if validation.labels is None else validation.labels
        self._right_before = predicted == self._expected

    @torch.no_grad()
    def __call__(self, strength: float) -> tuple[float, float]:
        """The drop in points, and the most that it is likely to be on new images."""
        self._hardened.guard.strength.fill_(strength)
        rng = generator("calibration")
        batches = zip(self._validation.batches(), self._undefended, strict=True)
        predicted = torch.cat(
            [self._labels(images.to(self._device), undefended, rng) for images, undefended in batches]
        )
        lost = 100 * (self._right_before.double() - (predicted == self._expected).double())
        every = torch.cat([lost, 100 * self._hardened.guard.more_rejections().double()])
        return float(lost.mean()), float(every.mean() + _MARGIN * every.std(correction=0) / len(every) ** 0.5)

    def _labels(self, images: Tensor, undefended: Answers, rng: torch.Generator) -> Tensor:
        def model(asked: Tensor) -> Answers:
            return undefended if asked is images else self._hardened.original.answer(asked)

        guard = self._hardened.guard
        noise = torch.rand(len(images), guard.noise_size, generator=rng).to(self._device)
        probabilities, flagged = guard(WholeModel(model), images, noise)
        labels = probabilities.argmax(1)
        # A rejected image counts as lost whatever is served for it, so a gate that only counts
        # gets the threshold that it would have in force.
        return (labels if flagged is None else labels.where(~flagged, -1)).cpu()


def calibrate(
    hardened: Hardened, validation: Images, max_drop: float, progress: Progress = silent
) -> Calibration:
    """Leaves the guard at the strength it returns."""
    cost = _Cost(hardened, validation)

    def affordable(strength: float) -> bool:
        return max(cost(strength)) <= max_drop

    strength = float(hardened.guard.strength)
    if hardened.defense.strength_range:
        weak, strong = hardened.defense.strength_range
        if affordable(strong):
            weak = strong
        for halving in range(_HALVINGS if weak < strong else 0):
            middle = (weak + strong) / 2
            weak, strong = (middle, strong) if affordable(middle) else (weak, middle)
            progress("Solving for the strength", (halving + 1) / _HALVINGS)
        strength = weak
    drop, _ = cost(strength)
    solved_to_nothing = hardened.defense.strength_range is not None and strength == 0
    return Calibration(strength, drop, within_limit=drop <= max_drop and not solved_to_nothing)
