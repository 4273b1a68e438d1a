"""A network with its optimiser and its learning-rate schedule, as the papers specify them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, Literal, TypeVar

import torch
from torch import Tensor, nn

from cloneward.models.training.muon import muon_with_adam
from cloneward.models.training.precision import fastest_dtype

Optimiser = Literal["adam", "adam-gan", "sgd", "rmsprop", "muon"]
Schedule = Literal["cosine", "constant", "drops-10-30-50", "drops-40-80"]
Network = TypeVar("Network", bound=nn.Module)

_OPTIMISERS: dict[Optimiser, Callable[..., torch.optim.Optimizer]] = {
    "adam": partial(torch.optim.Adam, fused=True),
    "adam-gan": partial(torch.optim.Adam, betas=(0.5, 0.999), fused=True),
    "sgd": partial(torch.optim.SGD, momentum=0.9, weight_decay=5e-4),
    "rmsprop": torch.optim.RMSprop,
}

_SCHEDULES: dict[Schedule, Callable[[float], float]] = {
    "cosine": lambda clock: (1 + math.cos(math.pi * clock)) / 2,
    "constant": lambda clock: 1.0,
    "drops-10-30-50": lambda clock: 0.3 ** sum(clock >= drop for drop in (0.1, 0.3, 0.5)),
    "drops-40-80": lambda clock: 0.3 ** sum(clock >= drop for drop in (0.4, 0.8)),
}


class Learner(Generic[Network]):
    def __init__(self, network: Network, optimiser: Optimiser, rate: float, schedule: Schedule) -> None:
        self.network = network
        self._weights = [weight for weight in network.parameters() if weight.requires_grad]
        self._schedule = _SCHEDULES[schedule]
        if optimiser == "muon":
            self._optimisers = muon_with_adam(network, fastest_dtype(self._weights[0].device), rate)
        else:
            self._optimisers = [_OPTIMISERS[optimiser](self._weights, lr=rate)]

    def descend(self, loss: Tensor, clock: float) -> None:
        """One step down the mean loss, `clock` (0..1) into the schedule. Other networks get no gradient."""
        for optimiser in self._optimisers:
            optimiser.zero_grad()
        loss.mean().backward(inputs=self._weights)
        for optimiser in self._optimisers:
            # The published SGD rates can blow up on a defense's answers; a bounded step stays finite.
            if isinstance(optimiser, torch.optim.SGD):
                nn.utils.clip_grad_norm_(self._weights, 10.0)
            optimiser.param_groups[0]["lr"] = optimiser.defaults["lr"] * self._schedule(clock)
            optimiser.step()

    def fit(
        self, images: Tensor, answers: Tensor, loss: Callable[[Tensor, Tensor], Tensor], clock: float
    ) -> None:
        """One step of a clone towards the target's answers."""
        if len(images) == 1:  # batch norm refuses a single value
            images, answers = torch.cat([images, images]), torch.cat([answers, answers])
        if len(images):
            self.descend(loss(self._in_mode(training=True)(images), answers), clock)

    def predict(self, images: Tensor) -> Tensor:
        """The output in evaluation mode. Gradients flow through it to the images."""
        return self._in_mode(training=False)(images)

    def _in_mode(self, *, training: bool) -> Network:
        return self.network if self.network.training == training else self.network.train(training)

    def state_dict(self) -> dict[str, Any]:
        return {
            "network": self.network.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in self._optimisers],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        for optimiser, saved in zip(self._optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(saved)
