"""The small network that tells the owner's kind of image from everything else."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cloneward.models.architectures.compact import compact
from cloneward.shape import ImageShape

_LONGEST_SIDE = 40
_SHARES = 2000


def reduced_shape(shape: ImageShape) -> ImageShape:
    return ImageShape(shape.channels, *(math.ceil(side / _block(side)) for side in shape[1:]))


def reduce(images: Tensor, shape: ImageShape) -> Tensor:
    """Average blocks of pixels, so that the gate costs about the same at any image size."""
    blocks = _block(shape.height), _block(shape.width)
    return images if blocks == (1, 1) else F.avg_pool2d(images, blocks, ceil_mode=True)


def standardise(images: Tensor) -> Tensor:
    """Take out each image's brightness and contrast, which say little about what it shows."""
    centred = images - images.mean((1, 2, 3), keepdim=True)
    return centred * (centred.square().mean((1, 2, 3), keepdim=True) + 1e-3).rsqrt()


def _block(side: int) -> int:
    return math.ceil(side / _LONGEST_SIDE)


class Gate(nn.Module):
    """A classifier of reduced images with one class more than the model: the last is "outlier"."""

    thresholds: Tensor
    """The scores below which 0, 1/2000, 2/2000 ... of benign images fall, under their worst shift."""

    def __init__(self, shape: ImageShape, classes: int) -> None:
        super().__init__()
        self.outlier_class = classes
        self.layers = compact(reduced_shape(shape), classes + 1)
        self.register_buffer("thresholds", torch.zeros(_SHARES + 1))

    def forward(self, reduced: Tensor) -> Tensor:
        return self.layers(0.4 + standardise(reduced) / 2)  # about the range of pixels

    def score(self, reduced: Tensor) -> Tensor:
        """The log-odds that an image is benign."""
        logits = self(reduced)
        return logits[:, :-1].logsumexp(1) - logits[:, -1]

    def rejects(self, reduced: Tensor, strength: Tensor) -> Tensor:
        row = (strength * _SHARES - 0.01).ceil().clamp(0, _SHARES).long().view(1)
        return (self.score(reduced) < self.thresholds[row]) & (row > 0)

    def set_thresholds(self, scores: list[Tensor]) -> None:
        """From the scores of held-back images, one tensor for each shift."""
        quantiles = [lower_confidence_quantiles(shifted.cpu()) for shifted in scores]
        self.thresholds.copy_(torch.stack(quantiles).amin(0))


def lower_confidence_quantiles(scores: Tensor) -> Tensor:
    """For each share, a score that fewer than that share of new images are likely to fall below.

    It is the quantile one standard error lower. Where that lies below the lowest score at hand,
    as with few images, an exponential tail takes over.
    """
    scores = scores.sort().values
    count = len(scores)
    shares = torch.linspace(0, 1, _SHARES + 1).clamp_min(1e-6)
    expected = shares * (count + 1)
    rank = expected / (1 + ((1 - shares) / expected).sqrt())
    spread = (scores[count // 4] - scores[0]).item() / math.log(2 + count / 4)
    tail = max(spread, 1.0) * rank.clamp_max(1).log()
    return scores[(rank.long() - 1).clamp(0, count - 1)] + tail
