"""MeCo's generator h(x, noise): a tiny network whose weights are drawn afresh for every image."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cloneward.randomness import generator
from cloneward.shape import ImageShape

_BLOCKS = 2
_MAPS = 2
_DILATION = 2
_TEXTURE = 0.01
_SMALLEST_SHARE = 0.05


def _standardise(maps: Tensor) -> Tensor:
    return F.layer_norm(maps, maps.shape[-1:])


class PerturbationNetwork(nn.Module):
    """Each channel of its output has mean 0 and variance 1, whatever it has learned.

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


class Amplitude(nn.Module):
    """The share of its largest size that the perturbation has: 1, or learned between a floor and 1."""

    def __init__(self, learned: bool) -> None:
        super().__init__()
        self.floor = _SMALLEST_SHARE if learned else 1.0
        self.logit = nn.Parameter(torch.zeros(()), requires_grad=learned)

    def forward(self) -> Tensor:
        return self.floor + (1 - self.floor) * self.logit.sigmoid()
