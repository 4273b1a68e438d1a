"""How familiar an image is to the model, judged from its features in two ways.

The Mahalanobis distance (Lee et al., 2018) on normalised features (Müller and Hein, 2025) needs no
outliers, so it catches kinds that nobody foresaw. It passes smooth and empty images, which lie near the
mean once blurred ones count as benign. A small classifier of benign images against outliers rejects those.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cloneward.defenses.base import Owner
from cloneward.defenses.common.features import main_axes
from cloneward.defenses.common.training import minimise

_AXES = 256
_HIDDEN = 128
_SHRINKAGE = 0.05
_BATCH = 64
_DROPOUT = 0.3
_SMOOTHING = 0.02


class FeatureScore(nn.Module):
    """From scaled features to two scores an image. Both are higher for benign images."""

    axes: Tensor
    """The main axes of benign features. All other directions share one variance, which saves most work."""
    precisions: Tensor
    """Along each axis, less that of the other directions, which comes last."""

    def __init__(self, width: int) -> None:
        super().__init__()
        axes = min(_AXES, width)
        self.register_buffer("axes", torch.zeros(width, axes))
        self.register_buffer("precisions", torch.ones(axes + 1))
        self.hidden, self.output = nn.Linear(width, _HIDDEN), nn.Linear(_HIDDEN, 1)

    def forward(self, scaled: Tensor) -> Tensor:
        squares = torch.cat([(scaled @ self.axes).square(), scaled.square().sum(1, keepdim=True)], 1)
        distance = (squares @ self.precisions[:, None]).clamp_min(1e-6)
        return torch.cat([-distance.log(), self._log_odds(scaled)], 1)

    def _log_odds(self, scaled: Tensor) -> Tensor:
        return self.output(self.hidden(scaled).relu())

    def fit(self, benign: Tensor, outliers: Tensor, steps: int, owner: Owner) -> None:
        self._fit_distance(benign)
        targets = torch.tensor([1 - _SMOOTHING, _SMOOTHING]).repeat_interleave(_BATCH).to(benign)

        def loss() -> Tensor:
            sides = [
                side[torch.randint(len(side), (_BATCH,), generator=owner.rng)] for side in (benign, outliers)
            ]
            kept = torch.rand(2 * _BATCH, benign.shape[1], generator=owner.rng).to(benign) > _DROPOUT
            log_odds = self._log_odds(torch.cat(sides) * kept / (1 - _DROPOUT))
            return F.binary_cross_entropy_with_logits(log_odds[:, 0], targets)

        minimise({self: 2e-3}, loss, steps, "Training the gate", owner)

    def _fit_distance(self, benign: Tensor) -> None:
        axes, variances = main_axes(benign, self.axes.shape[1])
        total, width = benign.square().sum(1).mean(), benign.shape[1]
        floor = _SHRINKAGE * total / width + 1e-6
        rest = 1 / ((total - variances.sum()).clamp_min(0) / max(width - len(variances), 1) + floor)
        self.axes.copy_(axes)
        self.precisions.copy_(torch.cat([1 / (variances + floor) - rest, rest[None]]))
