"""MobileNetV2 (Sandler et al., 2018) for small images: the stem and the 24-channel stage do not stride."""

from torch import Tensor, nn

from cloneward.models.architectures.layers import convolution, head, stem_stride
from cloneward.shape import ImageShape

# Expansion, channels, blocks, and the first block's stride.
_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 1),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def _unit(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Module:
    return nn.Sequential(
        convolution(inputs, outputs, kernel, stride, groups), nn.BatchNorm2d(outputs), nn.ReLU6(inplace=True)
    )


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, expansion: int, stride: int) -> None:
        super().__init__()
        width = inputs * expansion
        self.adds_input = inputs == outputs and stride == 1
        self.branch = nn.Sequential(
            _unit(inputs, width, 1) if expansion > 1 else nn.Identity(),
            _unit(width, width, 3, stride, groups=width),
            convolution(width, outputs, 1),
            nn.BatchNorm2d(outputs),
        )

    def forward(self, maps: Tensor) -> Tensor:
        return maps + self.branch(maps) if self.adds_input else self.branch(maps)


def mobilenetv2(shape: ImageShape, classes: int) -> nn.Module:
    features = 32
    layers = [_unit(shape.channels, features, 3, stem_stride(shape))]
    for expansion, channels, blocks, stride in _STAGES:
        for place in range(blocks):
            layers.append(InvertedResidual(features, channels, expansion, 1 if place else stride))
            features = channels
    return nn.Sequential(*layers, _unit(features, 1280, 1), head(1280, classes, dropout=0.2))
