"""A clone in training: its optimisers, its loss and a running average of its weights."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cloneward.data.images import batch_size_for
from cloneward.models.training.muon import muon_with_adam
from cloneward.models.training.precision import fastest_dtype
from cloneward.shape import ImageShape

Loss = Callable[[Tensor, Tensor], Tensor]
"""From logits and answers to one value an image."""


def tempered_cross_entropy(logits: Tensor, answers: Tensor, temperature: float = 4) -> Tensor:
    """Cross entropy on softened answers. It reads small probabilities, yet zeros do it no harm.

    The clone learns the target's logits divided by the temperature, which leaves its labels alone.
    """
    softened = F.normalize(answers.clamp_min(0) ** (1 / temperature), p=1)
    return F.cross_entropy(logits, softened, reduction="none", label_smoothing=0.02)


class CloneTrainer:
    """Trains any network. `clone`, an average of its recent weights, is the one to show and to score."""

    averaged_share: ClassVar[float] = 0.06
    """About how far back the average reaches, as a share of the steps so far."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network.train()
        self._device = next(network.parameters()).device
        self._dtype = fastest_dtype(self._device)
        self._optimisers = self.optimisers(network)
        self.clone = copy.deepcopy(network).eval().requires_grad_(False)
        self.steps = 0
        self._pairs = [
            (kept, fresh)
            for kept, fresh in zip(
                self.clone.state_dict().values(), network.state_dict().values(), strict=True
            )
            if kept.is_floating_point()
        ]

    def optimisers(self, network: nn.Module) -> list[torch.optim.Optimizer]:
        """Pretrained weights get gentle AdamW alone."""
        if getattr(network, "pretrained", False):
            return [torch.optim.AdamW(network.parameters(), 1e-3)]
        return muon_with_adam(network, self._dtype)

    def pace(self, progress: float) -> float:
        """The share of the learning rate in use: a short warm-up, a slow decline and a fall to zero."""
        return min(1, self.steps / 10, (500 / self.steps) ** 0.4) * min(1, 1.3 * max(0, 1 - progress))

    def learn(
        self, images: Tensor, answers: Tensor, progress: float, loss: Loss = tempered_cross_entropy
    ) -> Tensor:
        """One step, `progress` (0..1) of the way through training. Gives the mean loss."""
        self.steps += 1
        mean = loss(self._logits(self._network, images), answers).mean()
        mean.backward()
        for optimiser in self._optimisers:
            optimiser.param_groups[0]["lr"] = optimiser.defaults["lr"] * self.pace(progress)
            optimiser.step()
            optimiser.zero_grad()
        for kept, fresh in self._pairs:
            kept.lerp_(fresh, 1 / max(1, self.averaged_share * self.steps))
        return mean.detach()

    @torch.no_grad()
    def predict(self, images: Tensor) -> Tensor:
        """The clone's logits, for any number of images."""
        size = batch_size_for(ImageShape(*images.shape[1:]))
        return torch.cat([self._logits(self.clone.eval(), batch) for batch in images.split(size)])

    def _logits(self, network: nn.Module, images: Tensor) -> Tensor:
        if self._dtype == torch.float32:
            return network(images)
        with torch.autocast(self._device.type, self._dtype):
            return network(images).float()

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "network": self._network.state_dict(),
            "clone": self.clone.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in self._optimisers],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        self._network.load_state_dict(state["network"])
        self.clone.load_state_dict(state["clone"])
        for optimiser, saved in zip(self._optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(saved)
