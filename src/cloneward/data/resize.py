"""Bringing images to the size and the channels that a model takes."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from cloneward.data.images import WHITE_16_BIT, Images, batch_size_for
from cloneward.errors import InputError
from cloneward.limits import check_image_shape, check_image_size, check_memory, check_resized_side
from cloneward.options.model import CropOffset, Interpolation
from cloneward.shape import ImageShape

_LUMA = (0.299, 0.587, 0.114)  # ITU-R 601, as in Pillow
_STRIP_ROWS = 256
_VALUES_AT_ONCE = 2**26


@dataclass(frozen=True)
class ResizeSpec:
    """Resize, then crop, then bring the channels and the size to `shape`. None skips a step."""

    shape: ImageShape | None = None
    resize: int | None = None
    """The length of the shorter side."""
    crop: int | None = None
    """The side of the centre square that is kept. A smaller image is padded with black."""
    interpolation: Interpolation = "bilinear"
    crop_offset: CropOffset = "round"
    """Libraries disagree on a crop that starts between two pixels, and one pixel can change an answer."""
    white: int = field(default=WHITE_16_BIT, compare=False, repr=False)
    """What was white in the data's 16-bit files. A single file that is sent later cannot show it."""

    def __post_init__(self) -> None:
        for flag, side in (("--resize", self.resize), ("--crop", self.crop)):
            if side is not None:
                if side < 1:
                    raise InputError(f"{flag} cannot be {side}. Give a number of pixels, such as 224.")
                check_resized_side(side, flag)
        if self.shape:
            check_image_shape(self.shape, "The model")

    @property
    def needed_side(self) -> int | None:
        """The shorter side that an image may be scaled down to first. A bare crop needs every pixel."""
        return self.resize or (max(self.shape[1:]) if self.shape and not self.crop else None)

    def ending_in(self, shape: ImageShape) -> "ResizeSpec":
        return replace(self, shape=shape)

    def result(self, shape: ImageShape) -> ImageShape:
        """The shape that an image of `shape` ends in."""
        height, width = (self.crop, self.crop) if self.crop else self._resized(shape.height, shape.width)
        return self.shape or ImageShape(3 if shape.channels == 4 else shape.channels, height, width)

    def apply(self, pixels: Tensor) -> Tensor:
        """Resize an NCHW batch, which keeps its type: uint8, or float32 in 0..1."""
        shape = self.result(ImageShape(*pixels.shape[1:]))
        # Between the steps, a batch may be far larger than it is before or after them.
        at_once = max(1, _VALUES_AT_ONCE // (pixels.shape[1] * max(self.resize or 1, self.crop or 1) ** 2))
        if len(pixels) > at_once:
            return torch.cat([self.apply(part).contiguous() for part in pixels.split(at_once)])
        if pixels.shape[1] == 4 != shape.channels:
            pixels = on_white(pixels)
        pixels = _scale(pixels, *self._resized(*pixels.shape[2:]), self.interpolation)
        if self.crop:
            rounding = round if self.crop_offset == "round" else math.floor
            top, left = (rounding((side - self.crop) / 2) for side in pixels.shape[2:])
            bottom, right = pixels.shape[2] - self.crop - top, pixels.shape[3] - self.crop - left
            if min(top, left, bottom, right) >= 0:  # a view is cheaper
                pixels = pixels[:, :, top : top + self.crop, left : left + self.crop]
            else:
                pixels = F.pad(pixels, (-left, -right, -top, -bottom))
        return _convert_channels(
            _scale(pixels, shape.height, shape.width, self.interpolation), shape.channels
        )

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        if not self.resize:
            return height, width
        shorter = min(height, width)
        height, width = height * self.resize // shorter, width * self.resize // shorter
        check_image_size(height, width, "An image after --resize")
        return height, width


def resize_images(images: Images, spec: ResizeSpec) -> Images:
    shape, lazy = spec.result(images.shape), images.lazy
    if shape == images.shape and not spec.resize and not spec.crop and (lazy is None or lazy.specs):
        return images
    if lazy is not None:
        return Images(lazy.resized(spec), images.labels)
    pixels = allocate(len(images), shape, images.pixels.dtype)
    size = min(batch_size_for(shape), batch_size_for(images.shape))
    for start in range(0, len(images), size):
        pixels[start : start + size] = spec.apply(images.pixels[start : start + size])
    return Images(pixels, images.labels)


def check_pixel_memory(count: int, shape: ImageShape, dtype: torch.dtype = torch.uint8) -> None:
    needed = count * shape.size * dtype.itemsize
    check_memory(needed, f"{count:,} images of {shape}", "Give fewer images, or smaller ones.")


def allocate(count: int, shape: ImageShape, dtype: torch.dtype) -> Tensor:
    check_pixel_memory(count, shape, dtype)
    return torch.empty(count, *shape, dtype=dtype)


def on_white(pixels: Tensor) -> Tensor:
    """Lay images whose last channel is alpha on a white background."""
    white = 255 if pixels.dtype == torch.uint8 else 1
    laid = torch.empty_like(pixels[:, :-1])
    for top in range(0, pixels.shape[2], _STRIP_ROWS):  # the floats of a whole photo would take gigabytes
        rows = slice(top, top + _STRIP_ROWS)
        colour, alpha = pixels[:, :-1, rows], pixels[:, -1:, rows] / white
        laid[:, :, rows] = _to_dtype_of(pixels, colour * alpha + white * (1 - alpha))
    return laid


def _scale(pixels: Tensor, height: int, width: int, interpolation: Interpolation) -> Tensor:
    if pixels.shape[2:] == (height, width):
        return pixels
    if interpolation in ("bilinear", "bicubic"):  # with antialiasing, these are Pillow's filters
        scaled = F.interpolate(pixels, (height, width), mode=interpolation, antialias=True)
    else:
        method = Image.Resampling[interpolation.upper()]
        planes = [Image.fromarray(p).resize((width, height), method) for p in pixels.flatten(0, 1).numpy()]
        scaled = torch.from_numpy(np.stack([np.asarray(plane) for plane in planes])).view(
            *pixels.shape[:2], height, width
        )
    return scaled if scaled.dtype == torch.uint8 else scaled.clamp(0, 1)


def _convert_channels(pixels: Tensor, channels: int) -> Tensor:
    if pixels.shape[1] in (1, channels):
        return pixels.expand(-1, channels, -1, -1)
    if (pixels.shape[1], channels) == (3, 1):
        return _to_dtype_of(pixels, (pixels * torch.tensor(_LUMA).view(3, 1, 1)).sum(1, keepdim=True))
    raise InputError(
        f"The images have {pixels.shape[1]} channels, and the model takes {channels}. "
        "Give images with the model's channels."
    )


def _to_dtype_of(pixels: Tensor, values: Tensor) -> Tensor:
    return values.round().byte() if pixels.dtype == torch.uint8 else values.clamp(0, 1)
