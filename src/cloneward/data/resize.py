"""The runtime's resizing, for batches of tensors and for the options that ask for it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cloneward.limits import check_memory
from cloneward.options.model import ModelOptions
from cloneward_runtime.outputs import Pixels
from cloneward_runtime.resize import WHITE_16_BIT as WHITE_16_BIT
from cloneward_runtime.resize import Box, Resizing
from cloneward_runtime.shape import ImageShape, ResizeSteps


class ResizeSpec(Resizing):
    """It resizes a data set. torch has two of Pillow's filters, several times as fast, within one level.

    Its pixels must not change: ledgers of paid answers, and a gate's marks of its pool, hold their hashes.
    """

    @classmethod
    def of(cls, options: ModelOptions, shape: ImageShape | None) -> "ResizeSpec":
        """The resizing that these options ask for."""
        steps = ResizeSteps.parse(options.resize_steps) if options.resize_steps else None
        interpolation, offset = options.interpolation or "bilinear", options.crop_offset or "round"
        return cls(shape, options.resize, options.crop, interpolation, offset, steps=steps)

    def options(self) -> dict[str, Any]:
        """The values of the options that ask for this resizing."""
        values: dict[str, Any] = {"resize": self.resize, "crop": self.crop}
        if self.steps:
            values = {"resize_steps": str(self.steps)}
        values["interpolation"] = self.interpolation
        return values | ({"crop_offset": self.crop_offset} if self.window else {"squash": not self.resize})

    def apply(self, pixels: Tensor) -> Tensor:
        """Resize an NCHW batch, which keeps its type: uint8, or float32 in 0..1."""
        return torch.from_numpy(self.resized(pixels.numpy()))

    def _scaled(self, pixels: Pixels, size: tuple[int, int], box: Box | None = None) -> Pixels:
        if box or pixels.shape[2:] == size or self.interpolation not in ("bilinear", "bicubic"):
            return super()._scaled(pixels, size, box)
        scaled = F.interpolate(torch.from_numpy(pixels), size, mode=self.interpolation, antialias=True)
        return (scaled if scaled.dtype == torch.uint8 else scaled.clamp(0, 1)).numpy()


def scale_to(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Scale a batch inside a model bilinearly, as images are scaled when they are read."""
    # Antialiasing changes nothing when enlarging, and is slower and harder to export.
    shrinks = bool(images.shape[2] > size[0] or images.shape[3] > size[1])
    return F.interpolate(images, size, mode="bilinear", antialias=shrinks)


def as_floats(pixels: Tensor) -> Tensor:
    """Return pixels as floats in 0..1, with no copy if they are floats already."""
    return pixels / 255 if pixels.dtype == torch.uint8 else pixels


def join_pixels(batches: Sequence[Tensor]) -> Tensor:
    """Concatenate batches of pixels, which stay uint8 unless one of them holds floats."""
    if len(batches) == 1:
        return batches[0]
    same_type = len({batch.dtype for batch in batches}) == 1
    return torch.cat([batch if same_type else as_floats(batch) for batch in batches])


def check_pixel_memory(count: int, shape: ImageShape, dtype: torch.dtype = torch.uint8) -> None:
    """Refuse a batch of images that the machine's memory cannot hold."""
    needed = count * shape.size * dtype.itemsize
    check_memory(needed, f"{count:,} images of {shape}", "Give fewer images, or smaller ones.")


def allocate(count: int, shape: ImageShape, dtype: torch.dtype = torch.uint8) -> Tensor:
    """Make room for a batch of images, if the machine's memory can hold it."""
    check_pixel_memory(count, shape, dtype)
    return torch.empty(count, *shape, dtype=dtype)
