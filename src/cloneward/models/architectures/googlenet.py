"""GoogLeNet (Szegedy et al., 2015) for small images: a 3x3 stem, batch norm and no auxiliary heads."""

import torch
from torch import Tensor, nn

from cloneward.models.architectures.layers import convolution, head, stem_stride
from cloneward.shape import ImageShape

# The paper's table 1: the widths of 1x1, 3x3 reduce, 3x3, 5x5 reduce, 5x5 and pool projection.
_STAGES = (
    ((64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64)),
    (
        (192, 96, 208, 16, 48, 64),
        (160, 112, 224, 24, 64, 64),
        (128, 128, 256, 24, 64, 64),
        (112, 144, 288, 32, 64, 64),
        (256, 160, 320, 32, 128, 128),
    ),
    ((256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128)),
)


def _unit(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        convolution(inputs, outputs, kernel, stride), nn.BatchNorm2d(outputs, eps=1e-3), nn.ReLU(inplace=True)
    )


class Inception(nn.Module):
    def __init__(self, inputs: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        point, near_reduced, near, far_reduced, far, pooled = widths
        self.outputs = point + near + far + pooled
        self.branches = nn.ModuleList(
            [
                _unit(inputs, point, 1),
                nn.Sequential(_unit(inputs, near_reduced, 1), _unit(near_reduced, near, 3)),
                # The paper has 5x5 here; the network that MeCo attacks has 3x3.
                nn.Sequential(_unit(inputs, far_reduced, 1), _unit(far_reduced, far, 3)),
                nn.Sequential(nn.MaxPool2d(3, 1, 1), _unit(inputs, pooled, 1)),
            ]
        )

    def forward(self, maps: Tensor) -> Tensor:
        return torch.cat([branch(maps) for branch in self.branches], 1)


def googlenet(shape: ImageShape, classes: int) -> nn.Module:
    features = 192
    layers = [_unit(shape.channels, features, 3, stem_stride(shape))]
    for number, stage in enumerate(_STAGES):
        if number:
            layers.append(nn.MaxPool2d(3, 2, 1))
        for widths in stage:
            layers.append(module := Inception(features, widths))
            features = module.outputs
    return nn.Sequential(*layers, head(features, classes, dropout=0.2))
