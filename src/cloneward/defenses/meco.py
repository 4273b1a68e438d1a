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
from cloneward.defenses.base import Guard, Model, Owner, TunableDefense, ask, descend, largest
from cloneward.defenses.common import training
from cloneward.defenses.common.features import FeatureScaler
from cloneward.defenses.common.probabilities import TINY
from cloneward.defenses.hardened import Hardened
from cloneward.models.training.trainer import RECIPES, Recipe
from cloneward.options.commands import Augmentation, RecipeName
from cloneward.randomness import generator
from cloneward.targets.base import Target
from cloneward.transforms.augmentations import augment
from cloneward_runtime.shape import ImageShape

_PAPER = {"generator": "learned", "gamma": 0.5, "flow_steps": 2, "start": "scratch"}
_RELEASED = {"generator": "random", "gamma": 0, "flow_steps": 0, "start": "scratch"}
_FINE_TUNING_EPOCHS = 1.5
_GENERATOR_RATE, _SIZE_RATE = 0.1, 0.01
_STEERING, _ASCENT, _LARGEST_GAMMA = 6.0, 30.0, 20.0
_OF_THE_NETWORK = {"start", "recipe", "flow_steps", "size_reward", "batch_size", "learning_rate", "augment"}
_VIEWS, _HEAD_STEPS, _HEAD_BATCH, _HEAD_RATE = 1200, 300, 128, 2.0
_PHOTOS_A_STEP = 16
"""Each goes through the network two or three times, and 64 of them take 8 GB."""
_STRONGEST_ON_PHOTOS = 0.25
"""Steering would run away where noise makes a model name its commonest class, which is mostly right."""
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


class HeadGuard(MecoGuard):
    """Here T is the model as it is, and `network` is a linear head on its features that corrects its logits.

    The correction grows with the strength, so at 0 nothing has changed. With no features, there is no head.
    """

    def __init__(self, strength: float, model: Target, is_trained: bool) -> None:
        super().__init__(strength, nn.Sequential(), model.shape)
        if is_trained and model.gives_probabilities and (widths := [tap.width for tap in model.taps]):
            head = nn.Linear(sum(widths), model.classes, bias=False)
            nn.init.zeros_(head.weight)
            self.network = nn.Sequential(FeatureScaler(widths), head)

    def perturb(self, images: Tensor, noise: Tensor, share: Tensor | float = 1) -> Tensor:
        return super().perturb(images, noise, share).clamp(0, 1)  # the model may take bytes

    def forward(self, model: Model, images: Tensor, noise: Tensor) -> tuple[Tensor, None]:
        noisy = ask(model, self.perturb(images, noise))
        logits = noisy.probabilities.clamp_min(TINY).log()
        correction = self.strength * self.network(noisy.features) if self.network else 0
        return (logits + correction).softmax(1), None


class Meco(TunableDefense):
    """Perturb every query at random, and retrain the model to ignore that on real data (MeCo).

    A training step has three parts.

    1. `flow` moves the batch towards a higher loss, along equation 27. This is the robust step.
    2. The network h perturbs the moved batch.
    3. The model and h lower `objective`, which is equation 21 plus the loss on the clean batch.

    By default it does not run as published: it leaves out the robust step, and fine-tunes the model.
    `preset=paper` takes two steps of the flow and trains from scratch. Steering an unset strength,
    `size_reward`, and retraining only a head are our additions.
    """

    name: ClassVar[str] = "meco"
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "paper": {**_PAPER, "recipe": "meco-mnist"},
        "paper-cifar": {**_PAPER, "recipe": "meco-cifar"},
        "released": {**_RELEASED, "recipe": "meco-cifar", "batch_size": 64, "strength": 0.054},
    }
    typical_strength: ClassVar[float] = 0.1
    strongest: ClassVar[float] = 1.0

    strength: float | None = Field(None, ge=0, le=1)
    """The perturbation's standard deviation, for pixels in 0..1. Unset, it is solved for."""
    retrain: Literal["all", "head"] | None = None
    """Unset, only a head for photos or with no trainable weights, unless a setting trains the network."""
    generator: Literal["learned", "random"] = "learned"
    """Trained, as in the paper, or left random, as in its released code and always beside a head."""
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
    training_drop: float | None = Field(None, gt=0, le=100)
    """Training steers an unset strength to cost the right class this many points of probability.
    Unset, 0.8, or for photos twice the accuracy limit if that is more."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.start == "scratch" and self.epochs == 0:
            raise ValueError("start=scratch needs epochs above 0")
        if self.size_reward and not self.strength:
            raise ValueError("size_reward needs a strength, which is the largest size allowed")
        if self.retrain == "head" and self._network_settings:
            raise ValueError(f"{self._network_settings[0]} needs retrain=all")
        return self

    @property
    def _network_settings(self) -> list[str]:
        given = self.model_dump(exclude_defaults=True).keys() & _OF_THE_NETWORK
        return ["epochs"] if self.epochs else sorted(given)

    @property
    def needs_weights(self) -> bool:  # type: ignore[override]
        return self.retrain != "head"

    @property
    def reads_features(self) -> bool:  # type: ignore[override]
        return self.retrain == "head"

    def suited_to(self, model: Target) -> Self:
        if self.retrain or self._network_settings or not (model.shape.is_photo or model.network() is None):
            return self
        return self.changed(retrain="head")

    def build(self, model: Target) -> MecoGuard:
        if self.retrain == "head":
            return HeadGuard(self.initial_strength, model, self.epochs != 0)
        return MecoGuard(self.initial_strength, self.trainable_copy(model), model.shape)

    def fit(self, guard: MecoGuard, model: Target, owner: Owner) -> None:
        is_trained = self.epochs != 0 and next(guard.network.parameters(), None) is not None
        if is_trained:
            guard.gamma = torch.tensor(self.gamma, device=owner.device) if self.tau else None
            (self._train_head if self.retrain == "head" else self._train)(guard, model, owner)
        if model.shape.is_photo:
            guard.ceiling = float(guard.strength) if is_trained else _STRONGEST_ON_PHOTOS

    def bounded_strength(self, guard: MecoGuard, model: Target, images: Images) -> float:
        """Gamma alone cannot promise equation 20's bound, since training images are surer than new ones."""
        strength, tau = guard.strength, self.tau
        if tau is None:
            return float(strength)

        def answers(share: float) -> Tensor:
            guard.strength = share * strength
            return Hardened(model, self, guard).answer_all(images, generator("clean")).probabilities

        def excess(share: float) -> float:  # at 90% confidence
            distances = (answers(share) - clean).abs().sum(1)
            return float(distances.mean() + 1.28 * distances.std(correction=0) / len(images) ** 0.5) / tau

        clean = answers(0)
        if guard.ceiling:
            return float(strength * descend(excess, 1))
        return float(strength * (1 if excess(1) <= 1 else largest(lambda at: excess(at) <= 1, 0, 1, 6)))

    def _train(self, guard: MecoGuard, model: Target, owner: Owner) -> None:
        if self.start == "scratch":
            training.reset_weights(guard.network)
        guard.generator.requires_grad_(self.generator == "learned")
        recipe, size = self._recipe(guard), _LearnedSize(self.size_reward).to(owner.device)
        batches = training.endless_batches(
            owner.train, training.soft_labels(model, owner), recipe.batch_size, owner
        )
        steps = math.ceil(recipe.epochs * len(owner.train) / recipe.batch_size)

        def loss() -> Tensor:
            # Statistics of 16 photos, half of them noisy, would replace those that the model learnt.
            guard.network.train(self.start == "scratch" or not model.shape.is_photo)
            images, labels = next(batches)
            images, share = augment(images, recipe.augment, owner.rng), size()
            value, change = self.objective(guard, images, labels, owner.rng, share)
            self._ascend(guard, change, steps)
            self._steer(guard, change, labels, steps, owner)
            return value - size.reward(share)

        rates = {guard.network: recipe.learning_rate, guard.generator: _GENERATOR_RATE, size: _SIZE_RATE}
        training.minimise(rates, loss, steps, "Training MeCo", owner, recipe)
        guard.strength = guard.strength * size().detach()

    @torch.no_grad()  # `training.minimise` turns gradients on
    def _train_head(self, guard: MecoGuard, model: Target, owner: Owner) -> None:
        """Lower equation 21 on features that are read once, so the model makes only forward passes."""
        sample, size, views = owner.train.sample(_VIEWS // 2, owner.rng).loaded(), 8, []
        clean = model.answer_all(sample).probabilities
        clean, labels = clean.to(owner.device), training.with_labels(clean, sample).to(owner.device)
        batches = training.endless_batches(sample, torch.arange(len(sample)), size, owner)
        for step in range(steps := _VIEWS // size):
            images, rows = next(batches)
            noise = torch.rand(size, guard.noise_size + 1, generator=owner.rng).to(owner.device)
            shares = 0.25 + 0.75 * noise[:, :1]  # calibration will lower the strength
            noisy = model.answer(guard.perturb(images, noise[:, 1:], shares[..., None, None]))
            views.append((rows, shares * guard.strength, noisy.probabilities, noisy.features))
            self._steer(guard, clean[rows] - noisy.probabilities, labels[rows], steps, owner)
            owner.progress("Training MeCo", 0.99 * (step + 1) / steps)
        origins, strengths, answers, features = (torch.cat(column) for column in zip(*views, strict=True))
        scaler, head = guard.network.children()
        scaler.fit(features)  # type: ignore[operator]
        features, logits = strengths * scaler(features), answers.clamp_min(TINY).log()

        def loss() -> Tensor:
            rows = torch.randint(len(features), (_HEAD_BATCH,), generator=owner.rng).to(owner.device)
            noisy = logits[rows] + head(features[rows])
            change = clean[origins[rows]] - noisy.softmax(1)
            self._ascend(guard, change.detach(), _HEAD_STEPS)
            return F.cross_entropy(noisy, labels[origins[rows]]) + self._penalty(guard, change)

        rate = _HEAD_RATE / features.shape[1] / float(guard.strength.clamp_min(0.001))
        training.minimise({head: rate}, loss, _HEAD_STEPS, "Training MeCo", owner.during(0.99, 1))

    def objective(
        self,
        guard: MecoGuard,
        images: Tensor,
        labels: Tensor,
        rng: torch.Generator,
        share: Tensor | float = 1,
    ) -> tuple[Tensor, Tensor]:
        """Return equation 21 plus the clean loss, and how the perturbation changes each answer."""
        network = RECIPES.get(self.recipe, training.DEFAULT_RECIPE).at_precision(guard.network)
        moved = flow(network, images, labels, self.flow_steps, self.flow_step_size)
        noise = torch.rand(len(images), guard.noise_size, generator=rng).to(images.device)
        batches = [images, *([moved] if self.flow_steps else []), guard.perturb(moved, noise, share)]
        logits = network(torch.cat(batches)).chunk(len(batches))
        clean, unperturbed, noisy = logits[0], logits[-2], logits[-1]
        change = unperturbed.softmax(1) - noisy.softmax(1)
        risk = F.cross_entropy(noisy, labels) + F.cross_entropy(clean, labels)
        return risk + self._penalty(guard, change), change.detach()

    def _penalty(self, guard: MecoGuard, change: Tensor) -> Tensor:
        return (self.gamma if guard.gamma is None else guard.gamma) * change.abs().sum(1).mean()

    def _recipe(self, guard: MecoGuard) -> Recipe:
        recipe = RECIPES.get(self.recipe, training.DEFAULT_RECIPE)
        if self.start == "fine-tune":
            recipe = replace(
                recipe, epochs=_FINE_TUNING_EPOCHS, learning_rate=training.fine_tuning_rate(guard.network)
            )
        if guard.generator.shape.is_photo:
            recipe = replace(recipe, batch_size=_PHOTOS_A_STEP)
        return recipe.overridden_by(self)

    def _steer(self, guard: MecoGuard, change: Tensor, labels: Tensor, steps: int, owner: Owner) -> None:
        """Move an unset strength, since what a model can ignore differs tenfold between data sets."""
        if self.strength is None:
            is_photo = guard.generator.shape.is_photo
            goal = self.training_drop or max(0.8, 2 * owner.max_drop if is_photo else 0)
            drop = 100 * (change * labels).sum(1).mean()
            move = _STEERING / max(steps, 100) * (1 - drop / goal).clamp(-3, 3)
            guard.strength = (guard.strength * move.exp()).clamp(
                0.01, _STRONGEST_ON_PHOTOS if is_photo else 1
            )

    def _ascend(self, guard: MecoGuard, change: Tensor, steps: int) -> None:
        """Take a step of dual ascent: equation 20's multiplier grows while its bound is broken."""
        if self.tau and guard.gamma is not None:
            move = _ASCENT / max(steps, 100) * (change.abs().sum(1).mean() / self.tau - 1).clamp_max(1)
            guard.gamma = (guard.gamma + move).clamp(0, _LARGEST_GAMMA)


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
    was_training = network.training
    network.eval()  # so that an image's gradient is its own, and batch statistics stay as they are
    for _ in range(steps):
        with torch.enable_grad():
            moving = images.detach().requires_grad_()
            (gradients,) = torch.autograd.grad(
                F.cross_entropy(network(moving), labels, reduction="sum"), moving
            )
        move = velocity(images.flatten(1), gradients.flatten(1)).reshape(images.shape)
        images = (images + step_size * move / move.square().mean().sqrt().clamp_min(TINY)).clamp(0, 1)
    network.train(was_training)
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
