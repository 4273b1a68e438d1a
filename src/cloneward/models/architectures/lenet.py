"""LeNet-5 and its two smaller versions, with the layer sizes of MeCo's released code."""

from torch import nn

from cloneward.shape import ImageShape


def _lenet(shape: ImageShape, classes: int, maps: tuple[int, int], hidden: tuple[int, ...]) -> nn.Module:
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


def lenet5(shape: ImageShape, classes: int) -> nn.Module:
    return _lenet(shape, classes, (6, 16), (120, 84))


def lenet5_half(shape: ImageShape, classes: int) -> nn.Module:
    return _lenet(shape, classes, (3, 8), (60, 42))


def lenet5_fifth(shape: ImageShape, classes: int) -> nn.Module:
    return _lenet(shape, classes, (4, 10), (40,))
