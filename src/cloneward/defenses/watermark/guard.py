"""The mark: logits + scale * code(x) @ W, with the top class put back on top.

W is standard normal, and drawn from the key. The code is made of the model's main features, which any
good network for the task has too, so a clone learns the mark as it learns the task. The code must never
depend on the key: the p-values of `verify` rest on that.
"""

import hmac
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from cloneward.defenses.base import Guard, Model, ask
from cloneward.defenses.common.features import FeatureScaler, features_of, stand_in_for, unit
from cloneward.defenses.common.keyed_random import exact_keyed_normal
from cloneward.defenses.common.probabilities import TINY, one_hot, top_class
from cloneward.targets.base import Answers, Target

_COMPONENTS = 64
"""More make the test no stronger, since a clone learns the later ones poorly."""
_LEAD = 0.05
"""The least by which the top logit leads."""


def mark_key(key: bytes) -> bytes:
    """What a hardened file keeps. It does not give the key away, nor what other defenses draw from it."""
    return hmac.digest(key, b"watermark", "sha256")


class WatermarkGuard(Guard):
    file_format: ClassVar[int] = 4
    key: Tensor
    axes: Tensor
    """The main axes of honest images' scaled features."""
    gains: Tensor
    """They give each axis the same spread."""
    usual_oddness: Tensor
    weights: Tensor
    scale: Tensor
    flip_scale: Tensor
    """The scale at which the mark chooses the top class, or 0."""

    def __init__(self, model: Target, flips: bool) -> None:
        super().__init__()
        self.flips, self.labels_only = flips, not model.gives_probabilities
        self.stand_in, widths = stand_in_for(model)
        self.scaler = FeatureScaler(widths)
        components = min(_COMPONENTS, sum(widths))
        self.register_buffer("key", torch.zeros(32, dtype=torch.uint8))
        self.register_buffer("axes", torch.zeros(sum(widths), components))
        self.register_buffer("gains", torch.ones(components))
        self.register_buffer("usual_oddness", torch.ones(()))
        self.register_buffer("weights", torch.zeros(components, model.classes))
        self.register_buffer("scale", torch.zeros(()))
        self.register_buffer("flip_scale", torch.zeros(()))

    def forward(self, model: Model, images: Tensor, noise: Tensor) -> tuple[Tensor, None]:
        return self.respond(model, images, noise).probabilities, None

    def respond(self, model: Model, images: Tensor, noise: Tensor, clients: Sequence[str] = ()) -> Answers:
        truth = ask(model, images)
        scaled = self.scaled(images, truth)
        if clients:
            drawn = {client: self.weights_of(client or None).to(scaled) for client in set(clients)}
            shifts = torch.stack(
                [row @ drawn[name] for row, name in zip(self.code(scaled), clients, strict=True)]
            )
        else:
            shifts = self.code(scaled) @ self.weights
        return Answers(self.marked(truth.probabilities, shifts, scaled))

    def scaled(self, images: Tensor, truth: Answers) -> Tensor:
        return self.scaler(features_of(images, truth, self.stand_in))

    def code(self, scaled: Tensor) -> Tensor:
        return unit(scaled @ self.axes * self.gains)

    def marked(self, rows: Tensor, shifts: Tensor, scaled: Tensor) -> Tensor:
        logits, top = rows.clamp_min(TINY).log(), top_class(rows)
        if self.flips:
            top = one_hot((logits + self.flip_scale * self.flip_gains(scaled) * shifts).argmax(1), rows)
        if self.labels_only:
            return top
        logits = torch.where(rows > 0, logits + self.scale * shifts, -1 / TINY)
        rivals = (logits - top / TINY).amax(1, keepdim=True)
        served = torch.where(top > 0, logits.maximum(rivals + _LEAD), logits).softmax(1)
        # Equal scores for all classes are how a gate abstains.
        return torch.where(rows.amax(1, keepdim=True) > rows.amin(1, keepdim=True), served, rows)

    def oddness(self, scaled: Tensor) -> Tensor:
        """How far each image lies off the main axes."""
        return scaled.square().sum(1, keepdim=True) - (scaled @ self.axes).square().sum(1, keepdim=True)

    def flip_gains(self, scaled: Tensor) -> Tensor:
        """Labels flip more readily on odd images, which thieves send far more often than honest users."""
        return (self.oddness(scaled) / self.usual_oddness).clamp(0.5, 2) ** 3

    def weights_of(self, client: str | None) -> Tensor:
        """W, from the key itself. Each client's is independent of all the others."""
        purpose = "shared" if client is None else f"client {client}"
        return exact_keyed_normal(self.key.cpu().numpy().tobytes(), purpose, *self.weights.shape)

    def was_made_from(self, key: bytes) -> bool:
        return hmac.compare_digest(self.key.cpu().numpy().tobytes(), mark_key(key))
