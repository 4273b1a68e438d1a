"""The runtime's resizing, for a caller's photos, for tensors and for the options that ask for it."""

import os
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from cloneward.data.readers.filesystem import File
from cloneward.limits import check_memory
from cloneward.options.model import ModelOptions
from cloneward_runtime.decode import decode_photo
from cloneward_runtime.outputs import Pixels
from cloneward_runtime.resize import WHITE_16_BIT as WHITE_16_BIT
from cloneward_runtime.resize import Box, Resizing, join_pixels
from cloneward_runtime.shape import ImageShape, ResizeSteps

ImageSource = File | str | os.PathLike[str] | Image.Image
LARGEST_COMMON_SIDE = 224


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
        size = {"resize_steps": str(self.steps)} if self.steps else {"resize": self.resize, "crop": self.crop}
        framing = {"crop_offset": self.crop_offset} if self.window else {"squash": not self.resize}
        return {**size, "interpolation": self.interpolation, **framing}

    def apply(self, pixels: Tensor) -> Tensor:
        """Resize an NCHW batch, which keeps its type: uint8, or float32 in 0..1."""
        return torch.from_numpy(self.resized(pixels.numpy()))

    def _scaled(self, pixels: Pixels, size: tuple[int, int], box: Box | None = None) -> Pixels:
        if box or pixels.shape[2:] == size or self.interpolation not in ("bilinear", "bicubic"):
            return super()._scaled(pixels, size, box)
        scaled = F.interpolate(torch.from_numpy(pixels), size, mode=self.interpolation, antialias=True)
        return (scaled if scaled.dtype == torch.uint8 else scaled.clamp(0, 1)).numpy()


def decode_images(sources: Sequence[ImageSource], shape: ImageShape, resizing: Resizing | None) -> Tensor:
    """Decode a caller's files or Pillow images into the very pixels that `serve` and the runtime get."""
    steps = for_callers(shape, resizing)
    named = ((each.read(), each.name) if isinstance(each, File) else (each, "") for each in sources)
    return torch.from_numpy(join_pixels([decode_photo(photo, steps, name=name) for photo, name in named]))


def for_callers(shape: ImageShape, resizing: Resizing | None) -> Resizing:
    """Return a model's resizing as the runtime carries it out."""
    return Resizing(**vars(resizing or Resizing())).ending_in(shape)


def common_shape(shapes: Sequence[ImageShape], notes: list[str]) -> ImageShape:
    """Choose one shape for images of these shapes: their median, within a limit if they differ."""
    channels = max(shape.channels for shape in shapes)
    sizes = {shape[1:] for shape in shapes}
    if len(sizes) == 1:
        return ImageShape(channels, *sizes.pop())
    height, width = (statistics.median_low(shape[axis] for shape in shapes) for axis in (1, 2))
    scale = min(1, LARGEST_COMMON_SIDE / max(height, width))
    shape = ImageShape(channels, max(1, round(height * scale)), max(1, round(width * scale)))
    notes.append(f"The images come in {len(sizes):,} sizes. All were resized to {shape}.")
    return shape


def scale_to(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Scale a batch inside a model bilinearly, as images are scaled when they are read."""
    # Antialiasing changes nothing when enlarging, and is slower and harder to export.
    shrinks = bool(images.shape[2] > size[0] or images.shape[3] > size[1])
    return F.interpolate(images, size, mode="bilinear", antialias=shrinks)


def check_pixel_memory(count: int, shape: ImageShape, value_bytes: int = 1) -> None:
    """Refuse a batch of images that the machine's memory cannot hold."""
    needed = count * shape.size * value_bytes
    check_memory(needed, f"{count:,} images of {shape}", "Give fewer images, or smaller ones.")


def stacked(batches: Iterable[Pixels], count: int, shape: ImageShape) -> Tensor:
    """Copy batches of `count` images in all into one, which is uint8 unless some batch holds floats."""
    check_pixel_memory(count, shape)
    stack, done = torch.empty(count, *shape, dtype=torch.uint8), 0
    for batch in batches:
        if batch.dtype != np.uint8 and stack.dtype == torch.uint8:
            check_pixel_memory(count, shape, 4)
            earlier, stack = stack[:done], torch.empty(count, *shape, dtype=torch.float32)
            stack[:done].copy_(earlier).div_(255)
        # numpy copies on one thread. torch would wake its own, which then spin beside any decoders.
        stack.numpy()[done : done + len(batch)] = batch
        if batch.dtype == np.uint8 and stack.is_floating_point():
            stack.numpy()[done : done + len(batch)] /= 255
        done += len(batch)
    return stack
