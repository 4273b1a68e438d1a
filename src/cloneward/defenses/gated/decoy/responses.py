"""Answers that look like the model's and say nothing about it.

A decoy is a function of the image and the key. It never reads the model's answer to that image,
since even the sorted scores would let an attacker trace the true boundaries.

The key cuts the space of images into patches and gives each one a smooth classifier. The region
that the gate accepts then looks like a few more patches. One smooth function would not do: an
attacker would learn it and keep the answers that depart from it. Nor would a hash: true answers
would be the only ones that survive a small change of the image. Some classifiers serve many
scattered patches. Otherwise the decoys would average out, and leave the few true answers standing.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cloneward.defenses.common.keyed_random import keyed_normal, keyed_uniform
from cloneward.defenses.gated.decoy.gate import reduced_shape, standardise
from cloneward.shape import ImageShape

BANK_SIZE = 1024
_FILTERS = 12
_CODE = 16
_ANCHORS = 16
_LAYOUTS = 16
_BIAS_SLOPE = 0.3
"""How steeply the patches shrink from the first to the last. At 0 they would be of one size."""
_SHARPNESS = 3.0
"""Makes decoys about as confident as the answers in the bank."""


class DecoyAnswers(nn.Module):
    filters: Tensor
    centre: Tensor
    projection: Tensor
    """From the filters' pooled responses to a short code, which small changes hardly move."""
    directions: Tensor
    patch_biases: Tensor
    """An image's patch is the direction nearest to its code, once these are added."""
    rows: Tensor
    columns: Tensor
    """For the fine code: sums over every pixel, so that no change is known to leave a decoy alone."""
    sensitivities: Tensor
    """Of each patch to the fine code and to contrast. They vary, so the true model's are not unusual."""
    classifiers: Tensor
    anchors: Tensor
    """For each patch, the rows of the bank that its classifier moves between."""
    bank: Tensor
    """Logits that the model gave to other images."""
    usual_contrast: Tensor

    def __init__(self, shape: ImageShape, classes: int, patches: int) -> None:
        super().__init__()
        features = _FILTERS * math.prod(math.ceil(side / 8) for side in reduced_shape(shape)[1:])
        sizes = {
            "filters": (_FILTERS, shape.channels, 5, 5),
            "centre": (features,),
            "projection": (features, _CODE),
            "directions": (_CODE, patches),
            "patch_biases": (patches,),
            "rows": (_CODE, shape.channels * shape.height),
            "columns": (_CODE, shape.width),
            "sensitivities": (patches, 2),
            "classifiers": (patches, _ANCHORS, _CODE),
            "bank": (BANK_SIZE, classes),
        }
        for name, size in sizes.items():
            self.register_buffer(name, torch.zeros(size))
        self.register_buffer("anchors", torch.zeros(patches, _ANCHORS, dtype=torch.long))
        self.register_buffer("usual_contrast", torch.ones(()))

    def forward(self, images: Tensor, reduced: Tensor) -> Tensor:
        fine = ((self.rows @ images.flatten(1, 2)) * self.columns).sum(2)
        contrast = (_contrast(reduced) / self.usual_contrast).clamp(0.1, 2.0)
        return self._logits(self._code(reduced), fine, contrast).softmax(1)

    def _features(self, reduced: Tensor) -> Tensor:
        # A change that moved the patches and not the gate, or the reverse, would tell them apart.
        # So both look at the standardised image.
        responses = F.conv2d(standardise(reduced), self.filters, stride=2, padding=2).relu()
        return F.avg_pool2d(F.pad(responses, (2, 5, 2, 5)), 8, 4).flatten(1)

    def _code(self, reduced: Tensor) -> Tensor:
        return F.normalize((self._features(reduced) - self.centre) @ self.projection)

    def _logits(self, code: Tensor, fine: Tensor | float = 0.0, contrast: Tensor | float = 1.0) -> Tensor:
        patch = (code @ self.directions + self.patch_biases).argmax(1)
        to_fine, to_contrast = self.sensitivities[patch].split(1, 1)
        votes = (self.classifiers[patch] * (code + to_fine * fine)[:, None]).sum(2)
        # The linear term keeps answers moving where one anchor has all the weight, as true ones do.
        weights = (_SHARPNESS * votes).softmax(1) + 1.5 * (votes - votes.mean(1, keepdim=True)) / _ANCHORS
        return (weights[:, :, None] * self.bank[self.anchors[patch]]).sum(1) * contrast**to_contrast

    def fit(self, key: bytes, reduced: Tensor, shifted: Tensor, answers: Tensor) -> None:
        """Draw the keyed parts and scale them to some images, their shifted copies and their true answers."""
        reduced, shifted, answers = (part.to(self.bank.device) for part in (reduced, shifted, answers))
        self._fit_code(key, reduced, shifted)
        self.bank.copy_(answers.clamp_min(1e-30).log())
        code = self._code(reduced)

        def agreement(layout: int) -> int:
            self._draw_layout(key + bytes([layout]))
            return int((self._logits(code).argmax(1) == answers.argmax(1)).sum())

        # By luck, a layout may get whole classes right. The worst of 16 gives away four bits at most.
        self._draw_layout(key + bytes([min(range(_LAYOUTS), key=agreement)]))

    def _fit_code(self, key: bytes, reduced: Tensor, shifted: Tensor) -> None:
        for name in ("filters", "rows", "columns"):
            buffer = self.get_buffer(name)
            buffer.copy_(keyed_normal(key, name, *buffer.shape))
        self.filters += keyed_normal(key, "tones", *self.filters.shape[:2], 1, 1).to(self.filters) / 2
        # The code has length 1, and the fine code about 1/3.
        pixels = self.rows.shape[1] * self.columns.shape[1]
        self.rows /= 3 * math.sqrt(_CODE * pixels * (reduced.square().mean().item() + 1e-4))
        self.usual_contrast.copy_(_contrast(reduced).median())

        features, moved = self._features(reduced).cpu(), self._features(shifted).cpu()
        self.centre.copy_(features.mean(0))
        steadiest = _steadiest_axes(features - features.mean(0), moved - features)[:, :_CODE]
        self.projection[:, : steadiest.shape[1]] = steadiest

    def _draw_layout(self, key: bytes) -> None:
        """Lay out the patches and hand each one its classifier."""
        patches = len(self.patch_biases)
        ranks = torch.arange(1, patches + 1)
        self.directions.copy_(keyed_normal(key, "directions", _CODE, patches))
        self.patch_biases.copy_(-_BIAS_SLOPE * ranks.log())

        # Over half of the patches share the first classifier, a twelfth the second, and so on. The
        # common ones read little of the code, so that a clone learns them sooner than the truth.
        shared = (patches ** keyed_uniform(key, "sharing", patches) ** 4).long() - 1
        reach = math.sqrt(_CODE) * F.normalize((-torch.arange(_CODE) / ranks[:, None]).exp())
        classifiers = keyed_normal(key, "classifiers", patches, _ANCHORS, _CODE) * reach[:, None]
        self.classifiers.copy_(classifiers[shared])
        self.anchors.copy_(keyed_uniform(key, "anchors", patches, _ANCHORS)[shared] * BANK_SIZE)
        self.sensitivities.copy_(keyed_uniform(key, "habits", patches, 2)[shared])


def _contrast(images: Tensor) -> Tensor:
    return (images - images.mean((1, 2, 3), keepdim=True)).abs().mean((1, 2, 3))[:, None] + 1e-3


def _steadiest_axes(features: Tensor, changes: Tensor) -> Tensor:
    """Axes of unit spread along which images differ much and shifts do little, the best first.

    This is slow feature analysis. It makes a patch about as hard to leave as the gate's region.
    """
    features, changes = features.double(), changes.double()
    scatter = changes.T @ changes
    scatter += (0.1 * scatter.diagonal().mean() + 1e-6) * torch.eye(len(scatter))
    whitening = torch.linalg.cholesky(scatter).inverse().T
    whitened = features @ whitening
    variances, axes = torch.linalg.eigh(whitened.T @ whitened)
    return (whitening @ axes / (variances.clamp_min(0) + 1e-3).sqrt()).flip(1).float()
