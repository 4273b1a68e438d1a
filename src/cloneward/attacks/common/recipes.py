"""How an attack trains a network: our own recipe, and those that the papers specify."""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import nn

from cloneward.models.training.muon import muon_with_adam
from cloneward.models.training.optimisers import Optimisers

Optimiser = Literal["adam", "adam-gan", "sgd", "rmsprop", "muon"]
Schedule = Literal["cosine", "constant", "drops-10-30-50", "drops-40-80", "drops-50-80"]


class TrainerRecipe(NamedTuple):
    optimisers: Callable[[nn.Module], Optimisers]
    lr_factor: Callable[[float, int], float]
    """From the progress of training, in 0..1, and the step's number to a share of the peak rate."""
    averaged_share: float = 0
    """About how far back the clone's weight average reaches, as a share of the steps so far."""
    mixed_precision: bool = False


def _fast_optimisers(network: nn.Module) -> Optimisers:
    if getattr(network, "pretrained", False):  # long steps would wipe out what it knows
        return Optimisers(torch.optim.AdamW(network.parameters(), 1e-3))
    return muon_with_adam(network)


def _warm_up_and_decay(progress: float, step: int) -> float:
    return min(1, step / 10, (500 / step) ** 0.4) * min(1, 1.3 * max(0, 1 - progress))


FAST = TrainerRecipe(_fast_optimisers, _warm_up_and_decay, averaged_share=0.06, mixed_precision=True)

_OPTIMISERS: dict[Optimiser, Callable[..., torch.optim.Optimizer]] = {
    "adam": partial(torch.optim.Adam, fused=True),
    "adam-gan": partial(torch.optim.Adam, betas=(0.5, 0.999), fused=True),
    "sgd": partial(torch.optim.SGD, momentum=0.9, weight_decay=5e-4),
    "rmsprop": torch.optim.RMSprop,
}

_SCHEDULES: dict[Schedule, Callable[[float, int], float]] = {
    "cosine": lambda progress, _: (1 + math.cos(math.pi * progress)) / 2,
    "constant": lambda progress, _: 1.0,
    "drops-10-30-50": lambda progress, _: 0.3 ** sum(progress >= drop for drop in (0.1, 0.3, 0.5)),
    "drops-40-80": lambda progress, _: 0.3 ** sum(progress >= drop for drop in (0.4, 0.8)),
    "drops-50-80": lambda progress, _: 0.3 ** sum(progress >= drop for drop in (0.5, 0.8)),
}


def named_recipe(optimiser: Optimiser, rate: float, schedule: Schedule) -> TrainerRecipe:
    def optimisers(network: nn.Module) -> Optimisers:
        if optimiser == "muon":
            return muon_with_adam(network, rate)
        weights = [weight for weight in network.parameters() if weight.requires_grad]
        # The published SGD rates can blow up on a defense's answers; a bounded step stays finite.
        max_norm = 10.0 if optimiser == "sgd" else None
        return Optimisers(_OPTIMISERS[optimiser](weights, lr=rate), max_norm=max_norm)

    return TrainerRecipe(optimisers, _SCHEDULES[schedule])
