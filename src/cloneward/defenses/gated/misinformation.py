"""Kariyappa and Qureshi, "Defending Against Model Stealing Attacks with Adaptive Misinformation",
CVPR 2020."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cloneward.defenses.base import Guard, Model, Owner, TunableDefense
from cloneward.defenses.common.probabilities import top_class
from cloneward.defenses.common.surrogate import build_surrogate
from cloneward.defenses.common.training import DEFAULT_RECIPE, batches, descend, outliers, soft_labels
from cloneward.settings import Count
from cloneward.targets.base import Target

_BATCH = 64


def reverse_cross_entropy(logits: Tensor, answers: Tensor) -> Tensor:
    """-ln(1 - p), where p is the probability of each answer's top class."""
    others = logits.masked_fill(top_class(answers) > 0, -torch.inf)
    return (logits.logsumexp(1) - others.logsumexp(1)).mean()


class MisinformationGuard(Guard):
    def __init__(
        self, strength: float, sharpness: float, liar: nn.Module, detector: nn.Module | None
    ) -> None:
        super().__init__(strength)
        self.sharpness, self.liar, self.detector = sharpness, liar, detector

    def forward(self, model: Model, images: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        honest = model(images)
        judged = honest if self.detector is None else self.detector(images).softmax(1)
        confidence_loss = self.strength - judged.amax(1, keepdim=True)
        share = torch.sigmoid(self.sharpness * confidence_loss) * (self.strength > 0)
        return (1 - share) * honest + share * self.liar(images).softmax(1), confidence_loss[:, 0] > 0


class Misinformation(TunableDefense):
    """Answer low-confidence queries from a network trained to be wrong (Adaptive Misinformation)."""

    name: ClassVar[str] = "misinformation"
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {"paper": {"strength": 0.99}}
    typical_strength: ClassVar[float] = 0.5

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
    learning_rate: float = Field(DEFAULT_RECIPE.learning_rate, gt=0, le=1)
    """The peak rate of both networks."""

    @property
    def strongest(self) -> float:
        return 1.0

    def build(self, model: Target) -> MisinformationGuard:
        return MisinformationGuard(self.initial_strength, self.sharpness, *self._networks(model, None))

    def _networks(self, model: Target, rng: torch.Generator | None) -> tuple[nn.Module, nn.Module | None]:
        liar = build_surrogate(self.surrogate, model, rng)
        return liar, build_surrogate(self.surrogate, model, rng) if self.detector == "surrogate" else None

    def fit(self, guard: MisinformationGuard, model: Target, owner: Owner) -> None:
        liar, detector = guard.liar, guard.detector = self._networks(model, owner.rng)
        guard.to(owner.device)
        real = batches(owner.train, soft_labels(model, owner), _BATCH, owner)
        pool = outliers(model, self.steps * _BATCH, owner.rng)
        generated = batches(pool, model.answer_all(pool, owner.rng).probabilities, _BATCH, owner)
        wrong_steps = self.steps // 4 + 1

        def mixed_batch() -> tuple[Tensor, Tensor]:
            (images, labels), (strange, answers) = next(real), next(generated)
            return torch.cat([images, strange]), torch.cat([labels, answers])

        def be_wrong() -> Tensor:
            images, labels = mixed_batch()
            return reverse_cross_entropy(liar(images), labels)

        def doubt_outliers() -> Tensor:
            assert detector is not None
            images, labels = mixed_batch()
            known, strange = detector(images).chunk(2)
            return F.cross_entropy(known, labels[:_BATCH]) - self.exposure * strange.log_softmax(1).mean()

        descend({liar: self.learning_rate}, be_wrong, wrong_steps, "Training the wrong network", owner)
        if detector is not None:
            descend(
                {detector: self.learning_rate}, doubt_outliers, self.steps, "Training the detector", owner
            )
