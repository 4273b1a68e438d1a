"""The training step that clones, generators, defenses and targets all take."""

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer


class Optimisers:
    """Torch optimisers that step together. Each parameter group's rate at the start is its peak."""

    def __init__(self, *members: Optimizer, max_norm: float | None = None) -> None:
        self.members, self._max_norm = members, max_norm
        self._peak_rates = [group["lr"] for group in self._groups()]

    def step(self, loss: Tensor, lr_factor: float) -> None:
        """Lower `loss`, at this share of the peak rates. Weights that they do not hold get no gradient."""
        weights = [weight for group in self._groups() for weight in group["params"] if weight.requires_grad]
        loss.backward(inputs=weights)
        if self._max_norm:
            nn.utils.clip_grad_norm_(weights, self._max_norm)
        for group, peak in zip(self._groups(), self._peak_rates, strict=True):
            group["lr"] = peak * lr_factor
        for optimiser in self.members:
            optimiser.step()
            optimiser.zero_grad()

    def _groups(self) -> list[dict[str, Any]]:
        # Loading an optimiser's state replaces its groups, so they are looked up each time.
        return [group for optimiser in self.members for group in optimiser.param_groups]
