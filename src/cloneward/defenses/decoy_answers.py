"""Answers that look like the model's and say nothing about it.

A decoy is a function of the image and the key. It never reads the model's answer to that image,
since even the sorted scores would let an attacker trace the true boundaries.

The key cuts the space of images into patches, a few large and many small, and gives each patch a
smooth classifier of its own. The region that the gate accepts then looks like one more patch. One
smooth function would not do: an attacker would learn it and keep the answers that depart from it.
Nor would a hash: true answers would be the only ones that survive a small change of the image.
"""

import hashlib
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cloneward.defenses.decoy_gate import reduced_shape
from cloneward.shape import ImageShape

BANK_SIZE = 1024
_FILTERS = 12
_CODE = 16
_ANCHORS = 16
_ZIPF = 1.0
_SHARP = 2.5
_GRAIN = 0.05


def keyed_normal(key: bytes, purpose: str, *size: int) -> Tensor:
    """Normal numbers drawn from the whole key. A torch generator would keep only 32 bits of it."""
    stream = hashlib.shake_256(purpose.encode() + b"\0" + key).digest(2 * math.prod(size))
    high, low = torch.frombuffer(bytearray(stream), dtype=torch.uint8).view(-1, 2).float().T
    return torch.special.ndtri((256 * high + low + 0.5) / 2**16).view(size)


class DecoyAnswers(nn.Module):
    filters: Tensor
    centre: Tensor
    projection: Tensor
    """From the filters' pooled responses to a short code, which small changes hardly move."""
    rows: Tensor
    columns: Tensor
    """A little of every pixel goes into the code, so no change of the image is known to leave it as it was."""
    directions: Tensor
    sizes: Tensor
    """The patch of a code is the direction nearest to it, with a head start for the large ones."""
    classifiers: Tensor
    anchors: Tensor
    """For each patch, the rows of the bank that its classifier moves between."""
    bank: Tensor
    """Logits that the model gave to other images."""

    def __init__(self, shape: ImageShape, classes: int, patches: int) -> None:
        super().__init__()
        features = _FILTERS * math.prod(math.ceil(side / 8) for side in reduced_shape(shape)[1:])
        sizes = {
            "filters": (_FILTERS, shape.channels, 5, 5),
            "centre": (features,),
            "projection": (features, _CODE),
            "rows": (_CODE, shape.channels * shape.height),
            "columns": (_CODE, shape.width),
            "directions": (_CODE, patches),
            "sizes": (patches,),
            "classifiers": (patches, _ANCHORS, _CODE),
            "bank": (BANK_SIZE, classes),
        }
        for name, size in sizes.items():
            self.register_buffer(name, torch.zeros(size))
        self.register_buffer("anchors", torch.zeros(patches, _ANCHORS, dtype=torch.long))

    def forward(self, images: Tensor, reduced: Tensor) -> Tensor:
        grain = ((self.rows @ images.flatten(1, 2)) * self.columns).sum(2)
        code = F.normalize((self._features(reduced) - self.centre) @ self.projection + grain, dim=1)
        patch = (code @ self.directions + self.sizes).argmax(1)
        votes = (self.classifiers[patch] * code[:, None]).sum(2)
        # The linear term keeps answers moving where one anchor has all the weight, as true ones do.
        weights = (_SHARP * votes).softmax(1) + (votes - votes.mean(1, keepdim=True)) / _ANCHORS
        return (weights[:, :, None] * self.bank[self.anchors[patch]]).sum(1).softmax(1)

    def _features(self, reduced: Tensor) -> Tensor:
        responses = F.conv2d(reduced, self.filters, stride=2, padding=2).relu()
        pooled = F.avg_pool2d(F.pad(responses, (2, 5, 2, 5)), 8, 4).flatten(1)
        return F.normalize(pooled, dim=1, eps=1e-3)

    def fit(self, key: bytes, reduced: Tensor, answers: Tensor) -> None:
        """Draw the keyed parts, and scale them to images near the gate's boundary and the answers to those."""
        for name in ("filters", "rows", "columns", "directions", "classifiers"):
            buffer = self.get_buffer(name)
            buffer.copy_(keyed_normal(key, name, *buffer.shape))
        self.filters += keyed_normal(key, "tones", _FILTERS, self.filters.shape[1], 1, 1).to(self.filters) / 2
        self.rows *= _GRAIN / math.sqrt(self.rows.shape[1] * self.columns.shape[1]) * 3
        self.sizes.copy_(-_ZIPF * 0.4 * torch.arange(1, len(self.sizes) + 1).log())
        draws = torch.special.ndtr(keyed_normal(key, "anchors", *self.anchors.shape))
        self.anchors.copy_((draws * BANK_SIZE).long())

        features = self._features(reduced.to(self.filters.device)).cpu()
        self.centre.copy_(features.mean(0))
        _, spreads, axes = torch.linalg.svd(features - features.mean(0), full_matrices=False)
        whitening = axes[:_CODE].T / (spreads[:_CODE] / math.sqrt(len(features)) + 1e-4) / math.sqrt(_CODE)
        self.projection[:, : whitening.shape[1]] = whitening
        self.bank.copy_(answers.clamp_min(1e-30).log())
