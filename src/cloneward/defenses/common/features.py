"""Reading a model's features, or the pixels' if it gives none, and finding their main directions."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cloneward.defenses.base import Guard
from cloneward.errors import InputError
from cloneward.randomness import generator
from cloneward.targets.base import Answers, Target
from cloneward_runtime.shape import ImageShape

_LONGEST_SIDE = 40
_FILTERS, _FINE_FILTERS = 12, 32
_LARGEST = 4


def reduced_shape(shape: ImageShape) -> ImageShape:
    """Return the shape that `reduce` gives an image of this shape."""
    sides = (math.ceil(side / math.ceil(side / _LONGEST_SIDE)) for side in shape[1:])
    return ImageShape(shape.channels, *sides)


def reduce(images: Tensor, shape: ImageShape) -> Tensor:
    """Average blocks of pixels, so that the gate costs about the same at any image size."""
    blocks = math.ceil(shape.height / _LONGEST_SIDE), math.ceil(shape.width / _LONGEST_SIDE)
    return images if blocks == (1, 1) else F.avg_pool2d(images, blocks, ceil_mode=True)


def standardise(images: Tensor) -> Tensor:
    """Take out each image's brightness and contrast, which say little about what it shows."""
    centred = images - images.mean((1, 2, 3), keepdim=True)
    return centred * (centred.square().mean((1, 2, 3), keepdim=True) + 1e-3).rsqrt()


def coarse_responses(reduced: Tensor, filters: Tensor) -> Tensor:
    """Return each filter's response to the images, averaged over overlapping windows."""
    responses = F.conv2d(standardise(reduced), filters, stride=2, padding=2).relu()
    return F.avg_pool2d(F.pad(responses, (2, 5, 2, 5)), 8, 4).flatten(1)


class PixelFeatures(nn.Module):
    """Random filters. Some see every pixel, so no fine pattern hides in the blocks of the reduced image."""

    def __init__(self, shape: ImageShape) -> None:
        super().__init__()
        self.shape, rng = shape, generator("pixel features")
        windows = math.prod(math.ceil(side / 8) for side in reduced_shape(shape)[1:])
        self.widths = [_FILTERS * windows, _FINE_FILTERS]
        fine = torch.randn(_FINE_FILTERS, shape.channels, 4, 4, generator=rng)
        self.coarse = nn.Buffer(torch.randn(_FILTERS, shape.channels, 5, 5, generator=rng))
        self.fine = nn.Buffer((fine - fine.mean((2, 3), keepdim=True)) / fine[0].numel() ** 0.5)

    def forward(self, images: Tensor) -> Tensor:
        detail = F.conv2d(images, self.fine, stride=2, padding=2).abs().mean((2, 3))
        # The gate scales each group to length 1. Logarithms keep the amount of detail through that.
        detail = (detail + 0.01).log() + torch.arange(_FINE_FILTERS, device=images.device) % 2 * 6
        return torch.cat([coarse_responses(reduce(images, self.shape), self.coarse), detail], 1)


class FeatureScaler(nn.Module):
    """Gives each depth's features length 1, and then each feature the same spread over honest images."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        # Features x depths, with a 1 where a feature is from that depth.
        depths = torch.eye(len(widths)).repeat_interleave(torch.tensor(widths), 0)
        self.depths = nn.Buffer(depths, persistent=False)
        self.centre, self.gain = nn.Buffer(torch.zeros(sum(widths))), nn.Buffer(torch.ones(sum(widths)))

    def forward(self, features: Tensor) -> Tensor:
        # A feature that is seldom on can be huge in an honest image, and would decide the distance alone.
        return ((self._normalised(features) - self.centre) * self.gain).clamp(-_LARGEST, _LARGEST)

    def _normalised(self, features: Tensor) -> Tensor:
        return features * ((features.square() @ self.depths + 1e-12).rsqrt() @ self.depths.T)

    def fit(self, benign: Tensor) -> None:
        spread, centre = torch.std_mean(self._normalised(benign), 0, correction=0)
        self.centre.copy_(centre)
        self.gain.copy_(1 / (spread + 0.1 * spread.mean() + 1e-6))


class FeatureGuard(Guard):
    """It reads the features that come with the model's answer, or those of a stand-in if there are none."""

    def __init__(self, model: Target, strength: float = 0.0) -> None:
        super().__init__(strength)
        self.labels_only = not model.gives_probabilities
        self.stand_in = None if model.taps else PixelFeatures(model.shape)
        widths = self.stand_in.widths if self.stand_in else [tap.width for tap in model.taps]
        self.scaler, self.width = FeatureScaler(widths), sum(widths)

    def features(self, images: Tensor, truth: Answers) -> Tensor:
        if self.stand_in is not None:
            return self.stand_in(images)
        if truth.features is None:
            raise InputError("This guard reads the model's features. Call it with the hardened `.original`.")
        return truth.features


def unit(rows: Tensor) -> Tensor:
    """Scale each row to length 1."""
    return rows * (rows.square().sum(1, keepdim=True) + 1e-20).rsqrt()


def main_axes(centred: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the principal axes and the variance along each. Those beyond the number of rows are zero."""
    _, spreads, axes = torch.svd_lowrank(centred.cpu(), min(count + 16, *centred.shape), niter=3)
    missing = (0, count - len(spreads))
    return F.pad(axes, missing).to(centred), F.pad(spreads**2 / len(centred), missing).to(centred)


def steadiest_axes(centred: Tensor, changes: Tensor, count: int) -> Tensor:
    """Return axes of unit spread along which images differ much and shifts do little, the best first.

    This is slow feature analysis, within the main axes.
    """
    basis = main_axes(centred, min(2 * count, centred.shape[1]))[0]
    features, changes = (centred @ basis).cpu().double(), (changes @ basis).cpu().double()
    scatter = changes.T @ changes / len(changes)
    scatter.diagonal().add_(0.1 * scatter.diagonal().mean() + 1e-6)
    whitening = torch.linalg.cholesky(scatter).inverse().T
    whitened = features @ whitening
    variances, axes = torch.linalg.eigh(whitened.T @ whitened / len(whitened))
    steadiest = (whitening @ axes / (variances.clamp_min(0) + 1e-3).sqrt()).flip(1)[:, :count]
    return basis @ steadiest.float().to(basis.device)
