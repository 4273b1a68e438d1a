"""A clone in training: its optimiser, its loss and a running average of its weights."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cloneward.data.images import batch_size_for
from cloneward.shape import ImageShape

Loss = Callable[[Tensor, Tensor], Tensor]
"""From logits and answers to one value an image."""


def tempered_cross_entropy(logits: Tensor, answers: Tensor, temperature: float = 4) -> Tensor:
    """Cross entropy on softened answers. It reads small probabilities, yet zeros do it no harm."""
    softened = F.normalize(answers.clamp_min(0) ** (1 / temperature), p=1)
    return F.cross_entropy(logits, softened, reduction="none")


class Student:
    """Wraps any network. `clone` is the one to show and to score."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self._rate = 3e-4 if getattr(network, "pretrained", False) else 4e-3
        self._optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
        self.clone = copy.deepcopy(network).eval().requires_grad_(False)
        self.steps = 0

    def learn(
        self,
        images: Tensor,
        answers: Tensor,
        progress: float,
        weights: Tensor | None = None,
        loss: Loss = tempered_cross_entropy,
    ) -> Tensor:
        """One step, `progress` (0..1) of the way through training. Gives the loss."""
        self.steps += 1
        for group in self._optimiser.param_groups:
            group["lr"] = self._rate * min(1, self.steps / 20, 2 * (1 - progress))
        losses = loss(self._network(images), answers)
        mean = (losses if weights is None else losses * weights).mean()
        self._optimiser.zero_grad()
        mean.backward()
        self._optimiser.step()
        if self.steps % 4 == 1:
            self._average()
        return mean.detach()

    def _average(self) -> None:
        for kept, fresh in zip(
            self.clone.state_dict().values(), self._network.state_dict().values(), strict=True
        ):
            if kept.is_floating_point():
                kept.lerp_(fresh, min(1, 60 / self.steps))

    @torch.no_grad()
    def predict(self, images: Tensor) -> Tensor:
        """The clone's logits, for any number of images."""
        size = batch_size_for(ImageShape(*images.shape[1:]))
        return torch.cat([self.clone.eval()(batch) for batch in images.split(size)])

    def state_dict(self) -> dict[str, Any]:
        parts = {"network": self._network, "clone": self.clone, "optimiser": self._optimiser}
        return {"steps": self.steps} | {name: part.state_dict() for name, part in parts.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        self._network.load_state_dict(state["network"])
        self.clone.load_state_dict(state["clone"])
        self._optimiser.load_state_dict(state["optimiser"])
