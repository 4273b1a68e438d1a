"""MeCo, from "Defending against Data-Free Model Extraction by Distributionally Robust Defensive Training".

The paper is by Wang et al., NeurIPS 2023, and the equation numbers are those of its appendix.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import Field, model_validator
from torch import Tensor, nn

from cloneward.data.images import Images
from cloneward.defenses.base import Guard, Model, Owner, TunableDefense, largest
from cloneward.defenses.common.probabilities import TINY
from cloneward.defenses.common.training import (
    DEFAULT_RECIPE,
    endless_batches,
    fine_tuning_rate,
    minimise,
    reset_weights,
    soft_labels,
)
from cloneward.models.training.trainer import RECIPES, InBfloat16, Recipe
from cloneward.options.commands import Augmentation, RecipeName
from cloneward.randomness import generator
from cloneward.targets.base import Target
from cloneward.transforms.augmentations import augment
from cloneward_runtime.shape import ImageShape

_PAPER = {"generator": "learned", "gamma": 0.5, "flow_steps": 2, "start": "scratch"}
_RELEASED = {"generator": "random", "gamma": 0, "flow_steps": 0, "start": "scratch"}
_FINE_TUNING_EPOCHS = 1.5
_GENERATOR_RATE = 0.1
_SIZE_RATE = 0.01
_STEERING = 6.0
_ASCENT, _LARGEST_GAMMA = 30.0, 20.0
_PHOTOS_A_STEP = 16
"""Each goes through the network two or three times, and 64 of them take 8 GB."""
_BLOCKS, _MAPS, _DILATION = 2, 2, 2
_TEXTURE = 0.01
_SMALLEST_SHARE = 0.05


class MecoGuard(Guard):
    """MeCo's guard answers T(x + strength * h(x, noise)), where T is `network` and h is `generator`."""

    gamma: Tensor | None
    """What training solved for, if it was given a bound."""

    def __init__(self, strength: float, network: nn.Module, shape: ImageShape) -> None:
        super().__init__(strength)
        self.network, self.generator = network, PerturbationNetwork(shape)
        self.noise_size = self.generator.noise_size
        self.register_buffer("gamma", None)

    def perturb(self, images: Tensor, noise: Tensor, share: Tensor | float = 1) -> Tensor:
        return images + share * self.strength * self.generator(images, noise)

    def forward(self, model: Model, images: Tensor, noise: Tensor) -> tuple[Tensor, None]:
        return self.network(self.perturb(images, noise)).softmax(1), None

    @torch.no_grad()
    def share_within(self, tau: float, images: Images) -> float:
        """Return the largest share of the strength at which these images keep equation 20's bound."""
        device, rng = self.strength.device, generator("bound")
        batches = [batch.to(device) for batch in images.batches()]
        clean = [self.network(batch).softmax(1) for batch in batches]
        noise = [torch.rand(len(batch), self.noise_size, generator=rng).to(device) for batch in batches]

        def keeps_bound(share: float) -> bool:
            served = [self.network(self.perturb(*pair, share)) for pair in zip(batches, noise, strict=True)]
            distances = (torch.cat(served).softmax(1) - torch.cat(clean)).abs().sum(1)
            # It is to hold on new images, at 90% confidence.
            return bool(distances.mean() + 1.28 * distances.std(correction=0) / len(distances) ** 0.5 <= tau)

        return 1.0 if keeps_bound(1) else largest(keeps_bound, 0, 1, 6)


class Meco(TunableDefense):
    """Perturb every query at random, and retrain the model to ignore that on real data (MeCo).

    A training step has three parts.

    1. `flow` moves the batch towards a higher loss, along equation 27. This is the robust step.
    2. The network h perturbs the moved batch.
    3. The model and h lower `objective`, which is equation 21 plus the loss on the clean batch.

    By default it does not run as published: it leaves out the robust step, and fine-tunes the model.
    `preset=paper` takes two steps of the flow and trains from scratch. Steering an unset strength, and
    `size_reward`, are our additions.
    """

    name: ClassVar[str] = "meco"
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "paper": {**_PAPER, "recipe": "meco-mnist"},
        "paper-cifar": {**_PAPER, "recipe": "meco-cifar"},
        "released": {**_RELEASED, "recipe": "meco-cifar", "batch_size": 64, "strength": 0.054},
    }
    needs_weights: ClassVar[bool] = True
    typical_strength: ClassVar[float] = 0.1
    strongest: ClassVar[float] = 1.0

    strength: float | None = Field(None, ge=0, le=1)
    """The perturbation's standard deviation, for pixels in 0..1. Unset, it is solved for."""
    generator: Literal["learned", "random"] = "learned"
    """Trained with the classifier, as in the paper, or left random, as in its released code."""
    gamma: float = Field(0.5, ge=0)
    """The weight of the l1 distance between the clean and the perturbed answer."""
    tau: float | None = Field(None, gt=0, le=2)
    """The most that this distance may be on average. Training then solves for `gamma`."""
    size_reward: float = Field(0, ge=0)
    """Above 0, `h` also learns its size, up to `strength`, and the loss falls by this times its log."""
    flow_steps: int = Field(0, ge=0)
    """Q, the robust steps that move each batch towards a higher loss. The paper takes 2."""
    flow_step_size: float = Field(0.002, gt=0, le=1)
    """How far one such step moves the pixels, as a root mean square."""
    start: Literal["fine-tune", "scratch"] = "fine-tune"
    """Whether training starts from the model's weights or from fresh ones."""
    recipe: RecipeName = "quick"
    """The optimiser and its schedule. meco-mnist and meco-cifar are those of the paper's target models."""
    epochs: float | None = Field(None, ge=0, le=100_000)
    """Unset, 1.5 to fine-tune, else the recipe's. At 0 the original model answers the perturbed queries."""
    batch_size: int | None = Field(None, ge=2)
    """Images a step, which are also the flow's particles. Unset, the recipe's, or 16 photos."""
    learning_rate: float | None = Field(None, gt=0, le=1000)
    """The classifier's peak rate. Unset, a hundredth of the mean weight to fine-tune, else the recipe's."""
    augment: Augmentation | None = None
    """Random shifts and mirroring of the training images. Unset, the recipe's."""
    training_drop: float = Field(0.8, gt=0, le=100)
    """With no strength set, training steers it to cost the right class this many points of probability."""

    @model_validator(mode="after")
    def _trains_from_scratch(self) -> Self:
        if self.start == "scratch" and self.epochs == 0:
            raise ValueError("start=scratch needs epochs above 0")
        if self.size_reward and not self.strength:
            raise ValueError("size_reward needs a strength, which is the largest size allowed")
        return self

    def build(self, model: Target) -> MecoGuard:
        return MecoGuard(self.initial_strength, self.trainable_copy(model), model.shape)

    def fit(self, guard: MecoGuard, model: Target, owner: Owner) -> None:
        if self.epochs != 0:
            self._train(guard, model, owner)
        if self.tau:  # training images are surer than new ones, so gamma alone cannot promise the bound
            guard.strength = guard.strength * guard.eval().share_within(
                self.tau, owner.validation or owner.train
            )

    def _train(self, guard: MecoGuard, model: Target, owner: Owner) -> None:
        if self.start == "scratch":
            reset_weights(guard.network)
        guard.generator.requires_grad_(self.generator == "learned")
        recipe, size = self._recipe(guard), _LearnedSize(self.size_reward).to(owner.device)
        batches = endless_batches(owner.train, soft_labels(model, owner), recipe.batch_size, owner)
        steps = math.ceil(recipe.epochs * len(owner.train) / recipe.batch_size)

        guard.gamma = torch.tensor(self.gamma, device=owner.device) if self.tau else None

        def loss() -> Tensor:
            images, labels = next(batches)
            images, share = augment(images, recipe.augment, owner.rng), size()
            value, change = self.objective(guard, images, labels, owner.rng, share)
            if self.tau and guard.gamma is not None:
                guard.gamma = _ascended(guard.gamma, change.abs().sum(1).mean() / self.tau, steps)
            if self.strength is None:
                guard.strength = self._steered(guard.strength, 100 * (change * labels).sum(1).mean(), steps)
            return value - size.reward(share)

        rates = {guard.network: recipe.learning_rate, guard.generator: _GENERATOR_RATE, size: _SIZE_RATE}
        minimise(rates, loss, steps, "Training MeCo", owner, recipe)
        guard.strength = guard.strength * size().detach()

    def objective(
        self,
        guard: MecoGuard,
        images: Tensor,
        labels: Tensor,
        rng: torch.Generator,
        share: Tensor | float = 1,
    ) -> tuple[Tensor, Tensor]:
        """Return equation 21 plus the clean loss, and how the perturbation changes each answer."""
        is_mixed = RECIPES.get(self.recipe, DEFAULT_RECIPE).takes_bfloat16(guard.network)
        network = InBfloat16(guard.network) if is_mixed else guard.network
        moved = flow(network, images, labels, self.flow_steps, self.flow_step_size)
        noise = torch.rand(len(images), guard.noise_size, generator=rng).to(images.device)
        batches = [images, *([moved] if self.flow_steps else []), guard.perturb(moved, noise, share)]
        logits = network(torch.cat(batches)).chunk(len(batches))
        clean, unperturbed, noisy = logits[0], logits[-2], logits[-1]
        change = unperturbed.softmax(1) - noisy.softmax(1)
        risk = F.cross_entropy(noisy, labels) + F.cross_entropy(clean, labels)
        gamma = self.gamma if guard.gamma is None else guard.gamma
        return risk + gamma * change.abs().sum(1).mean(), change.detach()

    def _recipe(self, guard: MecoGuard) -> Recipe:
        recipe = RECIPES.get(self.recipe, DEFAULT_RECIPE)
        if self.start == "fine-tune":
            recipe = replace(
                recipe, epochs=_FINE_TUNING_EPOCHS, learning_rate=fine_tuning_rate(guard.network)
            )
        if guard.generator.shape.is_photo:
            recipe = replace(recipe, batch_size=_PHOTOS_A_STEP)
        return recipe.overridden_by(self)

    def _steered(self, strength: Tensor, drop: Tensor, steps: int) -> Tensor:
        """Move the strength so that `drop` nears `training_drop`.

        This is our addition: what a model can learn to ignore differs tenfold between data sets.
        """
        change = _STEERING / max(steps, 100) * (1 - drop / self.training_drop).clamp(-3, 3)
        return (strength * change.exp()).clamp(0.01, self.strongest)


def _ascended(gamma: Tensor, share_of_bound: Tensor, steps: int) -> Tensor:
    """Take a step of dual ascent: equation 20's multiplier grows while its bound is broken."""
    return (gamma + _ASCENT / max(steps, 100) * (share_of_bound - 1).clamp_max(1)).clamp(0, _LARGEST_GAMMA)


def velocity(points: Tensor, gradients: Tensor) -> Tensor:
    """Compute equation 27 for a batch: the loss's gradients, smoothed by the kernel, plus repulsion."""
    count = len(points)
    if count == 1:
        return gradients
    points = points - points.mean(0)
    lengths = points.square().sum(1)
    squares = (lengths[:, None] + lengths - 2 * points @ points.T).clamp_min(0).fill_diagonal_(0)
    rows, columns = torch.triu_indices(count, count, 1)
    # The median heuristic: a point's neighbours together weigh about as much as the point itself.
    bandwidth = squares[rows, columns].median().clamp_min(1e-6) / math.log(count + 1)
    kernel = torch.exp(-squares / bandwidth)
    repulsion = 2 / bandwidth * (kernel.sum(1, keepdim=True) * points - kernel @ points)
    return (kernel @ gradients + repulsion) / count


def flow(network: nn.Module, images: Tensor, labels: Tensor, steps: int, step_size: float) -> Tensor:
    """Move a batch towards a higher loss, by `step_size` a step as a root mean square over its pixels."""
    training = network.training
    network.eval()  # so that an image's gradient is its own, and batch statistics stay as they are
    for _ in range(steps):
        with torch.enable_grad():
            moving = images.detach().requires_grad_()
            (gradients,) = torch.autograd.grad(
                F.cross_entropy(network(moving), labels, reduction="sum"), moving
            )
        move = velocity(images.flatten(1), gradients.flatten(1)).reshape(images.shape)
        images = (images + step_size * move / move.square().mean().sqrt().clamp_min(TINY)).clamp(0, 1)
    network.train(training)
    return images


class PerturbationNetwork(nn.Module):
    """This is MeCo's h. Each channel of its output has mean 0 and variance 1, whatever it has learned.

    An image's weights are uniform within 1 of a learned centre, which itself stays within 1 of zero.
    So training can shape the perturbation, but neither shrink it nor make it predictable.
    """

    texture: Tensor

    def __init__(self, shape: ImageShape) -> None:
        super().__init__()
        self.shape = shape
        self.sizes = [_MAPS * shape.channels, _MAPS * _MAPS * 9, shape.channels * _MAPS] * _BLOCKS
        self.noise_size = sum(self.sizes)
        self.centre = nn.Parameter(torch.zeros(self.noise_size))
        # Without it a flat image has no variance to scale up, and would be answered unperturbed.
        self.register_buffer("texture", _TEXTURE * torch.randn(shape, generator=generator("texture")))

    def forward(self, images: Tensor, noise: Tensor) -> Tensor:
        # Batched matrix products stand in for a convolution with one group an image, which ONNX
        # could hold only at a fixed batch size.
        weights = (self.centre.tanh() + 2 * noise - 1).split(self.sizes, 1)
        maps = (images + self.texture).flatten(2)
        for narrow, spread, widen in zip(weights[::3], weights[1::3], weights[2::3], strict=True):
            maps = _standardise(narrow.unflatten(1, (_MAPS, -1)) @ maps).relu()
            maps = _standardise(spread.unflatten(1, (_MAPS, -1)) @ self._neighbours(maps)).relu()
            maps = _standardise(widen.unflatten(1, (-1, _MAPS)) @ maps)
        return maps.unflatten(2, self.shape[1:])

    def _neighbours(self, maps: Tensor) -> Tensor:
        """What a dilated 3x3 kernel sees of each map, as nine shifted copies."""
        _, height, width = self.shape
        padded = F.pad(maps.unflatten(2, (height, width)), [_DILATION] * 4)
        starts = (0, _DILATION, 2 * _DILATION)
        shifted = [padded[:, :, y : y + height, x : x + width] for y in starts for x in starts]
        return torch.cat(shifted, 1).flatten(2)


def _standardise(maps: Tensor) -> Tensor:
    return F.layer_norm(maps, maps.shape[-1:])


class _LearnedSize(nn.Module):
    """The share of its largest size that the perturbation has. It is 1 unless the size is rewarded."""

    def __init__(self, weight: float) -> None:
        super().__init__()
        self.weight, self.floor = weight, _SMALLEST_SHARE if weight else 1.0
        self.logit = nn.Parameter(torch.zeros(()), requires_grad=weight > 0)

    def forward(self) -> Tensor:
        return self.floor + (1 - self.floor) * self.logit.sigmoid()

    def reward(self, share: Tensor) -> Tensor:
        """This is our addition: equation 21 alone is least with no perturbation, whatever gamma is."""
        return self.weight * share.log()
