"""The proxy images of DFMS-HL: grey boxes, ellipses and triangles on a plain background."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cloneward.shape import ImageShape

_LONGEST_SIDE = 64


def draw_shapes(
    count: int,
    shape: ImageShape,
    rng: torch.Generator,
    shapes: int = 50,
    size: float = 0.1,
    contrast: float = 1,
) -> Tensor:
    """Images in 0..1. Each shape spans between half of `size` and `size`, as a fraction of the side.

    Greys are uniform, then stretched by `contrast` and clipped. The defaults are the paper's.
    """

    def stretch(grey: Tensor) -> Tensor:
        return ((grey - 0.5) * contrast + 0.5).clamp(0, 1)

    height, width = (min(side, _LONGEST_SIDE) for side in shape[1:])
    rows, columns = ((torch.arange(side) + 0.5) / side for side in (height, width))
    images = stretch(torch.rand(count, 1, 1, 1, generator=rng)).repeat(1, 1, height, width)
    for index in range(shapes):
        y, x, tall, wide, grey = torch.rand(5, count, 1, 1, 1, generator=rng)
        down = (rows[:, None] - y) / (size * (1 + tall) / 4)
        across = (columns - x) / (size * (1 + wide) / 4)
        # Each measure is 1 on the outline. An edge one pixel soft stands for the paper's blur.
        if index % 3 == 0:
            reach = torch.maximum(down.abs(), across.abs())
        elif index % 3 == 1:
            reach = (down.square() + across.square()).sqrt_()
        else:
            reach = torch.maximum(down, 2 * across.abs() - down)
        pixels_a_radius = 3 / 8 * size * max(height, width)
        images.lerp_(stretch(grey), reach.sub_(1).mul_(-pixels_a_radius).add_(0.5).clamp_(0, 1))
    if (height, width) != shape[1:]:
        images = F.interpolate(images, shape[1:], mode="bilinear")
    return images.repeat(1, shape.channels, 1, 1)
