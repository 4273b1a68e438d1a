"""A network for photographs, made to take 0..1 images of any size and either channel count."""

import torch
from torch import Tensor, nn

from cloneward.models.architectures.resnet import Depth, ResNet
from cloneward.models.libraries.blueprint import Blueprint
from cloneward.models.libraries.repository import IMAGENET_MEAN, IMAGENET_STD
from cloneward.shape import ImageShape
from cloneward.transforms.scaling import scale_to

# Most shrink their maps 32 times, so a smaller image would leave the last stage a single pixel.
_SMALLEST_SIDE = 64
_PLAIN_RESNETS = ("resnet18", "resnet34", "resnet50")


class Adapted(nn.Module):
    mean: Tensor
    std: Tensor
    base: str | None = None
    """The public model that its weights started from."""

    def __init__(self, network: nn.Module, size: tuple[int, int], blueprint: Blueprint | None = None) -> None:
        """`network` sees images of `size`. A plain ResNet needs no blueprint, as the zoo can build it."""
        super().__init__()
        self.size, self.blueprint = (
            size,
            None if blueprint is None or is_plain_resnet(blueprint) else blueprint,
        )
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN))
        self.register_buffer("std", torch.tensor(IMAGENET_STD))
        self._part = "network" if self.blueprint else "resnet"  # the prefix of its weights in a file
        self.add_module(self._part, network)

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2:] != self.size:
            images = scale_to(images, self.size)
        # Broadcasting turns a grey image into three channels.
        scores = getattr(self, self._part)((images - self.mean.view(3, 1, 1)) / self.std.view(3, 1, 1))
        return getattr(scores, "logits", scores)


class AdaptedResNet(Adapted):
    def __init__(self, depth: Depth, shape: ImageShape, classes: int) -> None:
        size = working_size(shape)
        super().__init__(ResNet(depth, ImageShape(3, *size), classes), size)


def working_size(shape: ImageShape) -> tuple[int, int]:
    return max(shape.height, _SMALLEST_SIDE), max(shape.width, _SMALLEST_SIDE)


def is_plain_resnet(blueprint: Blueprint) -> bool:
    """Such a network is stored under the zoo's name, which every version of cloneward reads."""
    return blueprint.name in _PLAIN_RESNETS and blueprint.config.keys() <= {"num_classes"}


def adapted_name(blueprint: Blueprint) -> str:
    return f"{blueprint.name}-adapted" if is_plain_resnet(blueprint) else str(blueprint)
