"""Pieces that the networks for small images share."""

import math

from torch import nn

from cloneward.shape import ImageShape

_LARGEST_FULL_SIZE = 96


def stem_stride(shape: ImageShape) -> int:
    """1, as published, up to MiniImageNet's size. Beyond, up to 3, at which a 3x3 kernel misses no pixel."""
    return min(3, math.ceil(max(shape.height, shape.width) / _LARGEST_FULL_SIZE))


def convolution(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    """Padded to keep the size, and with no bias, since batch norm follows."""
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)


def head(features: int, classes: int, dropout: float = 0.0) -> nn.Module:
    return nn.Sequential(
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(dropout), nn.Linear(features, classes)
    )
