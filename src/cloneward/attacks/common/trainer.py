"""A network that an attack trains by gradient steps: its clone, or a generator or other helper."""

from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from cloneward.attacks.common.losses import Loss, tempered_cross_entropy
from cloneward.attacks.common.recipes import FAST, TrainerRecipe
from cloneward.data.images import batch_size_for
from cloneward.models.training.precision import fastest_forward
from cloneward.shape import ImageShape

Network = TypeVar("Network", bound=nn.Module)


class NetworkTrainer(Generic[Network]):
    def __init__(self, network: Network, recipe: TrainerRecipe = FAST) -> None:
        self.network, self.steps = network.train(), 0
        self._recipe, self._optimisers = recipe, recipe.optimisers(network)
        self._average = None
        if recipe.averaged_share:
            update = partial(_update_average, recipe.averaged_share)
            self._average = AveragedModel(network, multi_avg_fn=update, use_buffers=True)
            self._average.eval().requires_grad_(False)

    @property
    def clone(self) -> nn.Module:
        """The network to show and to score: an average of recent weights, if the recipe keeps one."""
        return self._average.module if self._average else self.network

    def step(self, loss: Tensor, progress: float) -> None:
        """One step down the mean of `loss`, `progress` (0..1) of the way through training."""
        self.steps += 1
        self._optimisers.step(loss.mean(), self._recipe.lr_factor(progress, self.steps))
        if self._average:
            self._average.update_parameters(self.network)

    def learn(
        self,
        images: Tensor,
        answers: Tensor,
        progress: float,
        loss: Loss = tempered_cross_entropy,
        training: bool = True,
    ) -> Tensor:
        """One step towards the target's answers, if there are any. Gives the mean loss.

        Without `training` the network learns in evaluation mode, so its batch norm stays as it is.
        """
        if not len(images):
            return answers.new_zeros(())
        if len(images) == 1:  # batch norm refuses a single value
            images, answers = torch.cat([images, images]), torch.cat([answers, answers])
        losses = loss(self._forward(self.network, images, training=training), answers)
        self.step(losses, progress)
        return losses.detach().mean()

    def logits(self, images: Tensor) -> Tensor:
        """The clone's logits for one batch, in evaluation mode. Gradients flow back to the images."""
        return self._forward(self.clone, images, training=False)

    @torch.no_grad()
    def predict(self, images: Tensor) -> Tensor:
        """The clone's logits for any number of images, without gradients."""
        size = batch_size_for(ImageShape(*images.shape[1:]))
        return torch.cat([self.logits(batch) for batch in images.split(size)])

    def _forward(self, network: nn.Module, images: Tensor, *, training: bool) -> Tensor:
        if network.training != training:
            network.train(training)
        return fastest_forward(network, images) if self._recipe.mixed_precision else network(images)

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "network": self.network.state_dict(),
            "clone": self._average.module.state_dict() if self._average else None,
            "optimisers": [optimiser.state_dict() for optimiser in self._optimisers.members],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state.get("steps", 0)  # the release saved none where the schedule reads none
        self.network.load_state_dict(state["network"])
        for optimiser, saved in zip(self._optimisers.members, state["optimisers"], strict=True):
            optimiser.load_state_dict(saved)
        if self._average:
            self._average.module.load_state_dict(state["clone"])
            self._average.n_averaged.fill_(self.steps)


CloneTrainer = NetworkTrainer[nn.Module]


def _update_average(share: float, averages: Any, weights: Any, earlier_steps: Tensor | int) -> None:
    rate = 1 / max(1, share * (int(earlier_steps) + 1))
    for average, weight in zip(averages, weights, strict=True):
        if average.is_floating_point():
            average.lerp_(weight, rate)
