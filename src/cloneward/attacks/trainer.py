"""How an attack trains its clone: the losses, the step, and the optimisers that its settings can name."""

import math
from collections.abc import Callable
from copy import deepcopy
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cloneward.data.images import batch_size_for
from cloneward.models.training.trainer import Recipe, Trainer, drops, muon_with_adam, plain
from cloneward_runtime.shape import ImageShape

Loss = Callable[[Tensor, Tensor], Tensor]

_SMALLEST = torch.finfo(torch.float32).tiny
OptimiserName = Literal["adam", "adam-gan", "sgd", "rmsprop", "muon"]
ScheduleName = Literal["cosine", "constant", "drops-10-30-50", "drops-40-80", "drops-50-80"]

_OPTIMISERS = {
    "adam": plain(torch.optim.Adam, fused=True),
    "adam-gan": plain(torch.optim.Adam, betas=(0.5, 0.999), fused=True),
    "sgd": plain(torch.optim.SGD, momentum=0.9, weight_decay=5e-4),
    "rmsprop": plain(torch.optim.RMSprop),
    "muon": muon_with_adam,
}
_SCHEDULES = {
    "fast": lambda done, step: min(1, step / 10, (500 / step) ** 0.4) * min(1, 1.3 * max(0, 1 - done)),
    "cosine": lambda progress, _: (1 + math.cos(math.pi * progress)) / 2,
    "constant": lambda progress, _: 1.0,
    "drops-10-30-50": drops(0.3, 0.1, 0.3, 0.5),
    "drops-40-80": drops(0.3, 0.4, 0.8),
    "drops-50-80": drops(0.3, 0.5, 0.8),
}
_AVERAGED_SHARE = 0.06
"""About how far back the clone's weight average reaches, as a share of the steps so far."""


def recover_logits(probabilities: Tensor) -> Tensor:
    """Return the target's logits less their mean, as DFME does. A zero counts as the smallest float."""
    logs = probabilities.clamp_min(_SMALLEST).log()
    return logs - logs.mean(1, keepdim=True)


def logit_distance(logits: Tensor, probabilities: Tensor) -> Tensor:
    """Return each row's mean absolute distance from the target's recovered logits."""
    return (logits - recover_logits(probabilities)).abs().mean(1)


def cross_entropy(logits: Tensor, probabilities: Tensor) -> Tensor:
    """Return each row's cross entropy against the target's probabilities."""
    return -(probabilities * F.log_softmax(logits, 1)).sum(1)


def tempered_cross_entropy(logits: Tensor, answers: Tensor, temperature: float = 4) -> Tensor:
    """Return the cross entropy on softened answers. It reads small probabilities, yet zeros do it no harm.

    The clone learns the target's logits divided by the temperature, which leaves its labels alone.
    """
    softened = F.normalize(answers.clamp_min(0) ** (1 / temperature), p=1)
    return F.cross_entropy(logits, softened, reduction="none", label_smoothing=0.02)


def kl_divergence(logits: Tensor, probabilities: Tensor) -> Tensor:
    """Return each row's KL divergence from the target's probabilities to the clone's."""
    return cross_entropy(logits, probabilities) + torch.xlogy(probabilities, probabilities).sum(1)


def distillation_loss(logits: Tensor, answers: Tensor) -> Tensor:
    """Return `logit_distance` where logits can be recovered, and KL for answers that hold a zero.

    On a one-hot answer KL is the cross entropy of its label, so this serves both answer modes.
    """
    return torch.where((answers > 0).all(1), logit_distance(logits, answers), kl_divergence(logits, answers))


def class_balance_loss(probabilities: Tensor) -> Tensor:
    """Return minus the entropy of the batch's mean prediction, which is least when the classes are even."""
    shares = probabilities.mean(0)
    return (shares * shares.clamp_min(_SMALLEST).log()).sum()


class CloneTrainer(Trainer[nn.Module]):
    """A clone's trainer learns from answers. With no recipe it takes a fast one, and averages the weights."""

    state_names = (*Trainer.state_names, "clone")

    def __init__(self, network: nn.Module, recipe: Recipe | None = None) -> None:
        is_pretrained = getattr(network, "pretrained", False)  # long steps would wipe out what it knows
        optimisers, rate = (plain(torch.optim.AdamW), 1e-3) if is_pretrained else (muon_with_adam, 3e-3)
        super().__init__(network, recipe or Recipe(optimisers, rate, _SCHEDULES["fast"], "fastest"))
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
        """Step towards any answers. Without `training` it is in evaluation mode, so batch norm is fixed."""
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
