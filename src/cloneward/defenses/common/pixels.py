"""Small copies of images, and features of the pixels for a model that gives none."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cloneward.randomness import generator
from cloneward.shape import ImageShape

_LONGEST_SIDE = 40
_FILTERS, _FINE_FILTERS = 12, 32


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


def coarse_responses(reduced: Tensor, filters: Tensor) -> Tensor:
    """Of each filter, averaged over overlapping windows."""
    responses = F.conv2d(standardise(reduced), filters, stride=2, padding=2).relu()
    return F.avg_pool2d(F.pad(responses, (2, 5, 2, 5)), 8, 4).flatten(1)


class PixelFeatures(nn.Module):
    """Random filters. Some see every pixel, so no fine pattern hides in the blocks of the reduced image."""

    coarse: Tensor
    fine: Tensor

    def __init__(self, shape: ImageShape) -> None:
        super().__init__()
        self.shape, rng = shape, generator("pixel features")
        windows = math.prod(math.ceil(side / 8) for side in reduced_shape(shape)[1:])
        self.widths = [_FILTERS * windows, _FINE_FILTERS]
        fine = torch.randn(_FINE_FILTERS, shape.channels, 4, 4, generator=rng)
        self.register_buffer("coarse", torch.randn(_FILTERS, shape.channels, 5, 5, generator=rng))
        self.register_buffer("fine", (fine - fine.mean((2, 3), keepdim=True)) / fine[0].numel() ** 0.5)

    def forward(self, images: Tensor) -> Tensor:
        detail = F.conv2d(images, self.fine, stride=2, padding=2).abs().mean((2, 3))
        # The gate scales each group to length 1. Logarithms keep the amount of detail through that.
        detail = (detail + 0.01).log() + torch.arange(_FINE_FILTERS, device=images.device) % 2 * 6
        return torch.cat([coarse_responses(reduce(images, self.shape), self.coarse), detail], 1)
