"""ResNets (He et al., 2016). Layers are named as in torchvision and timm, whose weights then load."""

from typing import Literal

import torch.nn.functional as F
from torch import Tensor, nn

from cloneward.models.architectures.layers import convolution, stem_stride
from cloneward.shape import ImageShape

Depth = Literal[18, 34, 50]

_BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3)}


def _shortcut(inputs: int, outputs: int, stride: int) -> nn.Module:
    if inputs == outputs and stride == 1:
        return nn.Identity()
    return nn.Sequential(convolution(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.outputs = width
        self.conv1, self.bn1 = convolution(inputs, width, 3, stride), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = convolution(width, width, 3), nn.BatchNorm2d(width)
        self.downsample = _shortcut(inputs, width, stride)

    def forward(self, maps: Tensor) -> Tensor:
        branch = self.bn1(self.conv1(maps)).relu_()
        return (self.bn2(self.conv2(branch)) + self.downsample(maps)).relu_()


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.outputs = 4 * width
        self.conv1, self.bn1 = convolution(inputs, width, 1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = convolution(width, width, 3, stride), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = convolution(width, self.outputs, 1), nn.BatchNorm2d(self.outputs)
        self.downsample = _shortcut(inputs, self.outputs, stride)

    def forward(self, maps: Tensor) -> Tensor:
        branch = self.bn1(self.conv1(maps)).relu_()
        branch = self.bn2(self.conv2(branch)).relu_()
        return (self.bn3(self.conv3(branch)) + self.downsample(maps)).relu_()


class ResNet(nn.Module):
    """With `small_stem` it is the "8x" kind: a 3x3 stem and no pooling, so maps shrink 8 times, not 32."""

    def __init__(self, depth: Depth, shape: ImageShape, classes: int, *, small_stem: bool = False) -> None:
        super().__init__()
        kernel, stride = (3, stem_stride(shape)) if small_stem else (7, 2)
        self.conv1, self.bn1 = convolution(shape.channels, 64, kernel, stride), nn.BatchNorm2d(64)
        self.maxpool = nn.Identity() if small_stem else nn.MaxPool2d(3, 2, 1)
        stages, features = [], 64
        for stage, count in enumerate(_BLOCKS[depth]):
            blocks = []
            for place in range(count):
                stride = 2 if stage and not place else 1
                blocks.append((Bottleneck if depth == 50 else BasicBlock)(features, 64 << stage, stride))
                features = blocks[-1].outputs
            stages.append(nn.Sequential(*blocks))
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.fc = nn.Linear(features, classes)

    def forward(self, images: Tensor) -> Tensor:
        maps = self.maxpool(F.relu(self.bn1(self.conv1(images))))
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(maps)))).mean((2, 3)))
