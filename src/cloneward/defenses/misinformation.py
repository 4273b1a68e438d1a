"""Kariyappa and Qureshi, "Defending Against Model Stealing Attacks with Adaptive Misinformation",
CVPR 2020."""

import copy
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from cloneward.defenses.base import Guard, Model, Owner, TunableDefense
from cloneward.defenses.common import training
from cloneward.settings import Count
from cloneward.targets.base import Target
from cloneward.targets.oracle import top_label

_BATCH = 64


def reverse_cross_entropy(logits: Tensor, answers: Tensor) -> Tensor:
    """Return the mean of -ln(1 - p), where p is the probability of each answer's top class."""
    others = logits.masked_fill(top_label(answers) > 0, -torch.inf)
    return (logits.logsumexp(1) - others.logsumexp(1)).mean()


class MisinformationGuard(Guard):
    """It blends in the wrong network's answer as the detector's confidence falls below the strength."""

    def __init__(self, settings: "Misinformation", model: Target) -> None:
        super().__init__(settings.initial_strength)
        self.sharpness = settings.sharpness
        self.misinformer = training.build_surrogate(settings.surrogate, model)
        self.detector = copy.deepcopy(self.misinformer) if settings.detector == "surrogate" else None

    def forward(self, model: Model, images: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        undefended = model(images)
        judged = undefended if self.detector is None else self.detector(images).softmax(1)
        shortfall = self.strength - judged.amax(1, keepdim=True)
        share = torch.sigmoid(self.sharpness * shortfall) * (self.strength > 0)
        return (1 - share) * undefended + share * self.misinformer(images).softmax(1), shortfall[:, 0] > 0


class Misinformation(TunableDefense):
    """Answer low-confidence queries from a network trained to be wrong (Adaptive Misinformation)."""

    name = "misinformation"
    presets: ClassVar = {"paper": {"strength": 0.99}}
    typical_strength = 0.5
    strongest = 1.0

    strength: float | None = Field(None, ge=0, le=1)
    """The paper's tau: the confidence below which a query is misinformed. Unset, it is solved for."""
    sharpness: float = Field(10_000, gt=0)
    """The paper's nu: how abruptly the answer changes at that confidence."""
    detector: Literal["surrogate", "model"] = "surrogate"
    """Whose confidence counts: a surrogate trained to be unsure of outliers, or the model itself."""
    exposure: float = Field(1.0, ge=0)
    """The weight of the outliers in that surrogate's loss."""
    surrogate: str | None = None
    """The architecture of the detector and of the wrong network. Unset, the model's own."""
    steps: Count = 1200
    """Batches of 64 real and 64 generated images. The wrong network takes a quarter as many."""
    learning_rate: float = Field(training.DEFAULT_RECIPE.learning_rate, gt=0, le=1)
    """The peak rate of both networks."""

    def build(self, model: Target) -> MisinformationGuard:
        return MisinformationGuard(self, model)

    def fit(self, guard: MisinformationGuard, model: Target, owner: Owner) -> None:
        for network in guard.children():
            network.load_state_dict(training.build_surrogate(self.surrogate, model, owner.rng).state_dict())
        real = training.endless_batches(owner.train, training.soft_labels(model, owner), _BATCH, owner)
        generated = training.outlier_batches(model, self.steps, _BATCH, owner)
        batches = (map(torch.cat, zip(*pair, strict=True)) for pair in zip(real, generated, strict=True))

        def reverse_loss() -> Tensor:
            images, labels = next(batches)
            return reverse_cross_entropy(guard.misinformer(images), labels)

        def exposure_loss() -> Tensor:
            images, labels = next(batches)
            assert detector is not None
            known, unknown = detector(images).chunk(2)
            return F.cross_entropy(known, labels[:_BATCH]) - self.exposure * unknown.log_softmax(1).mean()

        rate, steps = self.learning_rate, self.steps // 4 + 1
        training.minimise({guard.misinformer: rate}, reverse_loss, steps, "Training the wrong network", owner)
        if (detector := guard.detector) is not None:
            training.minimise({detector: rate}, exposure_loss, self.steps, "Training the detector", owner)
