"""DenseNet-121 (Huang et al., 2017) for small images: a 3x3 stem, with the max-pool kept."""

import torch
from torch import Tensor, nn

from cloneward.models.architectures.layers import convolution, head, stem_stride
from cloneward.shape import ImageShape

_GROWTH = 32
_BLOCKS = (6, 12, 24, 16)


def _activation(features: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(features), nn.ReLU(inplace=True)]


class DenseLayer(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *_activation(inputs),
            convolution(inputs, 4 * _GROWTH, 1),
            *_activation(4 * _GROWTH),
            convolution(4 * _GROWTH, _GROWTH, 3),
        )

    def forward(self, maps: Tensor) -> Tensor:
        return torch.cat([maps, self.branch(maps)], 1)


def densenet121(shape: ImageShape, classes: int) -> nn.Module:
    features = 64
    stem = convolution(shape.channels, features, 3, stem_stride(shape))
    layers: list[nn.Module] = [stem, *_activation(features), nn.MaxPool2d(3, 2, 1)]
    for number, count in enumerate(_BLOCKS):
        if number:
            halving = convolution(features, features // 2, 1)
            layers += [*_activation(features), halving, nn.AvgPool2d(2, ceil_mode=True)]
            features //= 2
        for _ in range(count):
            layers.append(DenseLayer(features))
            features += _GROWTH
    return nn.Sequential(*layers, *_activation(features), head(features, classes))
