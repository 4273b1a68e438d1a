"""Kariyappa, Prakash and Qureshi, "Protecting DNNs from Theft using an Ensemble of Diverse Models",
ICLR 2021."""

import copy
from dataclasses import replace
from typing import Self

import torch
import torch.nn.functional as F
from pydantic import Field, model_validator
from torch import Tensor, nn

from cloneward.data.images import Images
from cloneward.defenses.base import Defense, Guard, Model, Owner
from cloneward.defenses.common import training
from cloneward.defenses.common.keyed_random import keyed_normal
from cloneward.defenses.meco import Meco, PerturbationNetwork
from cloneward.options.commands import Augmentation, Precision
from cloneward.settings import Count
from cloneward.targets.base import Target
from cloneward.transforms.augmentations import augment
from cloneward_runtime.shape import ImageShape

_BATCH = 32
_PERTURBED = _BATCH // 2
"""With MeCo, the rest stay clean, so that any weaker perturbation suits the members too."""
_CELLS = 6


def coherence(answers: Tensor) -> Tensor:
    """Return a smooth maximum of the cosines between answers, given as images x members x classes."""
    units = F.normalize(answers, dim=2)
    rows, columns = torch.triu_indices(answers.shape[1], answers.shape[1], 1, device=answers.device)
    return (units @ units.mT)[:, rows, columns].logsumexp(1).mean()


class HashRouter(nn.Module):
    """The secret hash. It reads a coarse thumbnail, so that a jittered query meets the same member."""

    def __init__(self, shape: ImageShape, members: int) -> None:
        super().__init__()
        self.projection = nn.Buffer(torch.zeros(shape.size))
        self.edges = nn.Buffer(torch.zeros(2 * members - 1))
        self.members = members

    def forward(self, images: Tensor) -> Tensor:
        return ((images.flatten(1) * self.projection).sum(1, keepdim=True) > self.edges).sum(1) % self.members

    def fit(self, key: bytes, queries: Images) -> None:
        """Draw the direction from the key, and cut it so that the members share `queries` evenly."""
        channels, height, width = queries.shape
        coarse = keyed_normal(key, "edm", 1, channels, _CELLS, _CELLS)
        projection = F.interpolate(coarse, (height, width), mode="bilinear").flatten()
        places = torch.cat([batch.flatten(1) @ projection for batch in queries.batches()])
        self.projection.copy_(projection)
        self.edges.copy_(places.quantile(torch.linspace(0, 1, len(self.edges) + 2)[1:-1]))


class EdmGuard(Guard):
    """It answers with the member of the ensemble that the hash picks."""

    def __init__(self, settings: "Edm", model: Target) -> None:
        super().__init__(settings.first_stage.initial_strength if settings.meco else 0.0)
        network = settings.trainable_copy(model)
        self.members = nn.ModuleList(copy.deepcopy(network) for _ in range(settings.members))
        self.router = HashRouter(model.shape, settings.members)
        self.generator = PerturbationNetwork(model.shape) if settings.meco else None
        self.noise_size = self.generator.noise_size if self.generator else 0

    def perturb(self, images: Tensor, noise: Tensor) -> Tensor:
        return images if self.generator is None else images + self.strength * self.generator(images, noise)

    def forward(self, model: Model, images: Tensor, noise: Tensor) -> tuple[Tensor, None]:
        chosen, images = self.router(images), self.perturb(images, noise)
        traced = torch.jit.is_tracing()  # type: ignore[attr-defined]
        if torch.compiler.is_exporting() or traced or not len(images):
            # A graph cannot route by value, so there every member sees every image.
            logits = self.members[0](images)
            for index in range(1, len(self.members)):
                logits = torch.where(chosen[:, None] == index, self.members[index](images), logits)
            return logits.softmax(1), None
        parts = [self.members[index](images[chosen == index]) for index in chosen.unique().tolist()]
        return torch.cat(parts)[chosen.argsort(stable=True).argsort()].softmax(1), None


class Edm(Defense):
    """Let a secret hash pick one of several models that agree only on real data (EDM)."""

    name = "edm"
    needs_weights = True
    keyed = True
    uses_pool = True

    members: int = Field(5, ge=2, le=32)
    """How many copies of the model are trained and stored."""
    diversity: float = Field(0.15, ge=0)
    """The weight of the members' agreement on outliers in the loss."""
    steps: Count = 600
    """Training steps, each of 32 real images a member, and 32 from the pool, or else generated ones."""
    augment: Augmentation = "none"
    """Random shifts and mirroring of both kinds."""
    learning_rate: float | None = Field(None, gt=0, le=1)
    """The members' peak rate. Unset, a hundredth of the mean weight."""
    precision: Precision = "auto"
    """auto takes bfloat16 for a large network on hardware that computes it natively."""
    meco: bool = False
    """Train MeCo first, build the ensemble from its network, and perturb every query."""
    meco_epochs: float = Field(1.0, ge=0, le=100_000)
    """The length of that first stage."""
    strength: float | None = Field(None, ge=0, le=1)
    """With meco, the perturbation's standard deviation, for pixels in 0..1. Unset, it is solved for."""

    @model_validator(mode="after")
    def _strength_is_mecos(self) -> Self:
        if self.strength is not None and not self.meco:
            raise ValueError("strength is the size of MeCo's perturbation, so it needs meco=true")
        return self

    @property
    def first_stage(self) -> Meco:
        return Meco(strength=self.strength, epochs=self.meco_epochs, learning_rate=self.learning_rate)

    @property
    def strength_range(self) -> tuple[float, float] | None:
        return self.first_stage.strength_range if self.meco else None

    def build(self, model: Target) -> EdmGuard:
        return EdmGuard(self, model)

    def fit(self, guard: EdmGuard, model: Target, owner: Owner) -> None:
        if self.meco:
            self._start_from_meco(guard, model, owner)
        real = training.endless_batches(owner.train, training.soft_labels(model, owner), _BATCH, owner)
        pool = owner.pool or training.outliers(model, self.steps * _BATCH, owner.rng)
        unrelated = training.endless_batches(pool, torch.arange(len(pool)), _BATCH, owner)
        guard.router.fit(owner.key, pool)
        recipe = replace(training.DEFAULT_RECIPE, precision=self.precision)

        def loss() -> Tensor:
            outlier_images = augment(next(unrelated)[0], self.augment, owner.rng)
            risks, answers = [], []
            for member in guard.members:
                # Each member has its own real batch, which is what first sets the copies apart.
                images, labels = next(real)
                images = augment(images, self.augment, owner.rng)
                noise = torch.rand(_PERTURBED, guard.noise_size, generator=owner.rng).to(owner.device)
                images[:_PERTURBED] = guard.perturb(images[:_PERTURBED], noise)
                known, unknown = recipe.at_precision(member)(torch.cat([images, outlier_images])).chunk(2)
                risks.append(F.cross_entropy(known, labels))
                answers.append(unknown.softmax(1))
            return torch.stack(risks).mean() + self.diversity * coherence(torch.stack(answers, 1))

        rate = self.learning_rate or training.fine_tuning_rate(guard.members)
        training.minimise({guard.members: rate}, loss, self.steps, "Training the ensemble", owner)

    def _start_from_meco(self, guard: EdmGuard, model: Target, owner: Owner) -> None:
        trained = self.first_stage.build(model).to(owner.device)
        self.first_stage.fit(trained, model, owner)
        guard.strength, guard.generator = trained.strength, trained.generator.requires_grad_(False)
        for member in guard.members:
            member.load_state_dict(trained.network.state_dict())
