"""An ImageNet ResNet made to take 0..1 images of any size and either channel count."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cloneward.models.resnet import Depth, ResNet
from cloneward.shape import ImageShape

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

# The network shrinks maps 32 times, so a smaller image would leave its last stage a single pixel.
_SMALLEST_SIDE = 64


class AdaptedResNet(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, depth: Depth, shape: ImageShape, classes: int) -> None:
        super().__init__()
        self._size = max(shape.height, _SMALLEST_SIDE), max(shape.width, _SMALLEST_SIDE)
        self._enlarges = self._size != shape[1:]
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN))
        self.register_buffer("std", torch.tensor(IMAGENET_STD))
        self.resnet = ResNet(depth, ImageShape(3, *self._size), classes)

    def forward(self, images: Tensor) -> Tensor:
        if self._enlarges:
            images = F.interpolate(images, self._size, mode="bilinear")
        # Broadcasting turns a grey image into three channels.
        return self.resnet((images - self.mean.view(3, 1, 1)) / self.std.view(3, 1, 1))
