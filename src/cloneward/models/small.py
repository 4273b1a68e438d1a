"""Small networks: `compact`, which is the default clone, and LeNet-5 with the sizes of MeCo's released code.

Pooling comes before normalisation and activation, which then see a quarter of the values.
"""

import math

from torch import Tensor, nn

from cloneward_runtime.shape import ImageShape

_WORKING_SIDE = 48


def compact(shape: ImageShape, classes: int, width: int = 32) -> nn.Module:
    """Build the default clone, which is chosen for its accuracy per second of training."""
    return (_shallow if shape.is_small_grayscale else _deep)(shape, classes, width)


def _shallow(shape: ImageShape, classes: int, width: int) -> nn.Module:
    """Two convolutions and a dense layer, which keeps track of where things are."""
    side = max(shape.height, shape.width)
    stride, pool = (2 if side > 12 else 1), (2 if side > 4 else 1)
    cells = math.prod(math.ceil(length / (stride * pool * pool)) for length in shape[1:])
    return nn.Sequential(
        _Centre(),
        _block(shape.channels, width, kernel=5, stride=stride, pool=pool),
        _block(width, 48, pool=pool),
        nn.Flatten(),
        nn.Linear(48 * cells, 128),
        nn.SiLU(),
        nn.Linear(128, classes),
    )


def _deep(shape: ImageShape, classes: int, width: int) -> nn.Module:
    """Three residual stages. The first stride brings large images down to the working size."""
    side = max(shape.height, shape.width)
    stride = math.ceil(side / _WORKING_SIDE)
    pools = [2 if side > least else 1 for least in (16, 8, 4)]
    features = 4 * width if classes <= 64 else 8 * width
    return nn.Sequential(
        _Centre(),
        _block(shape.channels, width, kernel=stride // 2 * 2 + 3, stride=stride, pool=pools[0]),
        _Residual(width),
        _block(width, 2 * width, pool=pools[1]),
        _Residual(2 * width),
        _block(2 * width, features, pool=pools[2]),
        _Residual(features),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(features, classes),
    )


def _block(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, pool: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False),
        nn.MaxPool2d(pool, ceil_mode=True) if pool > 1 else nn.Identity(),
        nn.BatchNorm2d(outputs),
        nn.SiLU(),
    )


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.block = _block(width, width)

    def forward(self, maps: Tensor) -> Tensor:
        return maps + self.block(maps)


class _Centre(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return 2 * images - 0.8


def lenet(shape: ImageShape, classes: int, maps: tuple[int, int], hidden: tuple[int, ...]) -> nn.Module:
    """Build a LeNet-5 with these numbers of feature maps and of hidden units."""
    # The network is drawn for 32x32: smaller images are padded to that, larger ones pooled down later.
    padding = [max(0, 33 - side) // 2 for side in (shape.height, shape.width)]
    layers: list[nn.Module] = [
        nn.Conv2d(shape.channels, maps[0], 5, padding=(padding[0], padding[1])),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(maps[0], maps[1], 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(5) if max(shape.height, shape.width) > 32 else nn.Identity(),
        nn.Flatten(),
    ]
    width = maps[1] * 5 * 5
    for size in hidden:
        layers += [nn.Linear(width, size), nn.ReLU()]
        width = size
    return nn.Sequential(*layers, nn.Linear(width, classes))
