"""The default clone: a small network that fits any image size and class count."""

from torch import nn

from cloneward.shape import ImageShape


def _block(inputs: int, outputs: int, kernel: int, stride: int) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


def compact(shape: ImageShape, classes: int) -> nn.Module:
    return nn.Sequential(
        *_block(shape.channels, 16, 5, 2),
        *_block(16, 32, 3, 2),
        *_block(32, 64, 3, 2),
        nn.AdaptiveAvgPool2d(4),
        nn.Flatten(),
        nn.Linear(64 * 16, 128),
        nn.ReLU(),
        nn.Linear(128, classes),
    )
