"""How an attack trains its clone, and the optimisers and schedules that its settings can name."""

import math
from copy import deepcopy
from typing import Literal

import torch
from torch import Tensor, nn

from cloneward.attacks.common.losses import Loss, tempered_cross_entropy
from cloneward.data.images import batch_size_for
from cloneward.models.training.trainer import (
    Optimisers,
    Recipe,
    Schedule,
    Trainer,
    drops,
    muon_with_adam,
    plain,
)
from cloneward_runtime.shape import ImageShape

OptimiserName = Literal["adam", "adam-gan", "sgd", "rmsprop", "muon"]
ScheduleName = Literal["cosine", "constant", "drops-10-30-50", "drops-40-80", "drops-50-80"]

_OPTIMISERS: dict[OptimiserName, Optimisers] = {
    "adam": plain(torch.optim.Adam, fused=True),
    "adam-gan": plain(torch.optim.Adam, betas=(0.5, 0.999), fused=True),
    "sgd": plain(torch.optim.SGD, momentum=0.9, weight_decay=5e-4),
    "rmsprop": plain(torch.optim.RMSprop),
    "muon": muon_with_adam,
}
_SCHEDULES: dict[ScheduleName, Schedule] = {
    "cosine": lambda progress, _: (1 + math.cos(math.pi * progress)) / 2,
    "constant": lambda progress, _: 1.0,
    "drops-10-30-50": drops(0.3, 0.1, 0.3, 0.5),
    "drops-40-80": drops(0.3, 0.4, 0.8),
    "drops-50-80": drops(0.3, 0.5, 0.8),
}
_AVERAGED_SHARE = 0.06
"""About how far back the clone's weight average reaches, as a share of the steps so far."""


class CloneTrainer(Trainer[nn.Module]):
    """A clone's trainer learns from answers. With no recipe it takes a fast one, and averages the weights."""

    state_names = (*Trainer.state_names, "clone")

    def __init__(self, network: nn.Module, recipe: Recipe | None = None) -> None:
        super().__init__(network, recipe or _fast_recipe(network))
        self.clone = network if recipe else deepcopy(network).eval().requires_grad_(False)
        """The network to show and to score."""

    def learn(
        self,
        images: Tensor,
        answers: Tensor,
        progress: float,
        loss: Loss = tempered_cross_entropy,
        training: bool = True,
    ) -> None:
        """Take one step towards the target's answers, if there are any.

        Without `training` the network learns in evaluation mode, so its batch norm stays as it is.
        """
        if not len(images):
            return
        if len(images) == 1:  # batch norm refuses a single value
            images, answers = torch.cat([images, images]), torch.cat([answers, answers])
        self.step(loss(self.forward(images, training=training), answers), progress)
        if self.clone is not self.network:
            self._update_average()

    def logits(self, images: Tensor) -> Tensor:
        """Return the clone's logits for one batch, in evaluation mode. Gradients flow back to the images."""
        return self.forward(images, self.clone, training=False)

    @torch.no_grad()
    def predict(self, images: Tensor) -> Tensor:
        """Return the clone's logits for any number of images, without gradients."""
        size = batch_size_for(ImageShape(*images.shape[1:]))
        return torch.cat([self.logits(batch) for batch in images.split(size)])

    @torch.no_grad()
    def _update_average(self) -> None:
        averages, weights = ([*side.parameters(), *side.buffers()] for side in (self.clone, self.network))
        for average, weight in zip(averages, weights, strict=True):
            if self.steps == 1:
                average.copy_(weight)
            elif average.is_floating_point():
                average.lerp_(weight, 1 / max(1, _AVERAGED_SHARE * self.steps))


def named_recipe(optimiser: OptimiserName, rate: float, schedule: ScheduleName) -> Recipe:
    """Return the recipe that an attack's settings name."""
    # The published SGD rates can blow up on a defense's answers; a bounded step stays finite.
    bound = 10.0 if optimiser == "sgd" else None
    precision: Literal["auto", "fastest"] = "fastest" if optimiser == "muon" else "auto"
    return Recipe(_OPTIMISERS[optimiser], rate, _SCHEDULES[schedule], precision, bound)


def _fast_recipe(network: nn.Module) -> Recipe:
    if getattr(network, "pretrained", False):  # long steps would wipe out what it knows
        return Recipe(plain(torch.optim.AdamW), 1e-3, _warm_up_and_decay, "fastest")
    return Recipe(muon_with_adam, 3e-3, _warm_up_and_decay, "fastest")


def _warm_up_and_decay(progress: float, step: int) -> float:
    return min(1, step / 10, (500 / step) ** 0.4) * min(1, 1.3 * max(0, 1 - progress))
