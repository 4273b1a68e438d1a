"""Scaling a batch inside a model, as images are scaled when they are read."""

import torch.nn.functional as F
from torch import Tensor


def scale_to(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Bilinear. Antialiasing changes nothing when enlarging, and is slower and harder to export."""
    shrinks = bool(images.shape[2] > size[0] or images.shape[3] > size[1])
    return F.interpolate(images, size, mode="bilinear", antialias=shrinks)
