"""Bringing images to the size and the channels that a model takes, and the limits on sizes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from PIL import Image

from cloneward_runtime.errors import InputError
from cloneward_runtime.outputs import Pixels
from cloneward_runtime.shape import CropOffset, ImageShape, Interpolation, ResizeSteps

MAX_IMAGE_SIDE = 32_768
MAX_IMAGE_PIXELS = 150_000_000
MAX_INPUT_SIDE = 4_096
"""For what a model takes. An image file may be larger, since it is scaled down as it is read."""
WHITE_16_BIT = 65535
Size = tuple[int, int]  # the height and the width
Box = tuple[float, float, float, float]
"""The left, top, right and bottom edges, which may fall between pixels."""

_LUMA = np.array([0.299, 0.587, 0.114], np.float32).reshape(3, 1, 1)  # ITU-R 601, as in Pillow
_STRIP_ROWS = 256
_VALUES_AT_ONCE = 2**26
_LONGEST_PHOTO = 8
"""The ratio of the sides beyond which an image is a strip."""


@dataclass(frozen=True)
class Resizing:
    """How images are resized, then cropped, then brought to `shape`. None skips a step."""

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
    dim: bool = field(default=False, compare=False, repr=False)
    """Whether those files stayed far below white, so that a dim one is no mistake."""
    steps: ResizeSteps | None = None
    """In place of `resize` and `crop`, where they cannot say what is done."""

    def __post_init__(self) -> None:
        largest = self.steps and max(*self.steps.box, *self.steps.window)
        for flag, side in (("--resize", self.resize), ("--crop", self.crop), ("--resize-steps", largest)):
            if isinstance(side, int):
                check_resized_side(side, flag)
        if self.shape:
            check_image_shape(self.shape, "The model")

    @property
    def window(self) -> Size | None:
        """The height and the width of the crop, if there is one."""
        if self.steps:
            return self.steps.window
        return (self.crop, self.crop) if self.crop else None

    @property
    def needed_side(self) -> int | None:
        """The shorter side that an image may be scaled down to first. A bare crop needs every pixel."""
        if self.steps:
            return max(self.steps.box)
        return self.resize or (max(self.shape[1:]) if self.shape and not self.crop else None)

    def ending_in(self, shape: ImageShape) -> Self:
        return replace(self, shape=shape)

    def result(self, shape: ImageShape) -> ImageShape:
        """The shape that an image of `shape` ends in."""
        if self.shape:
            return self.shape
        height, width = self.window or self._scaled_size(shape.height, shape.width)
        check_image_size(height, width, "An image after --resize")
        return ImageShape(3 if shape.channels == 4 else shape.channels, height, width)

    def resized(self, pixels: Pixels) -> Pixels:
        """Resize an NCHW batch, which keeps its type: uint8, or float32 in 0..1."""
        shape = self.result(ImageShape(*pixels.shape[1:]))
        size = self._scaled_size(*pixels.shape[2:])
        # Between the steps, a batch may be far larger than it is before or after them.
        at_once = max(1, _VALUES_AT_ONCE // (pixels.shape[1] * math.prod(size)))
        if len(pixels) > at_once:
            parts = np.split(pixels, range(at_once, len(pixels), at_once))
            return np.concatenate(list(map(self.resized, parts)))
        pixels = on_white(pixels, shape.channels)
        if self.window:
            pixels = self._cropped(pixels, size, self.window, shape.channels)
        elif not _is_strip(size):
            pixels = self._scaled(pixels, size)
        return _convert_channels(self._scaled(pixels, shape[1:]), shape.channels)

    def first_step(self, image: Image.Image) -> Image.Image:
        """Scale a whole upright image as `resized` would, which spares two copies of a large photo."""
        size = self._scaled_size(image.height, image.width)
        if _is_strip(size) or (self.steps and self.steps.mode == "trim"):
            return image
        if self.shape and not (self.window or self.resize):
            size = self.shape[1:]
        return image if size == image.size[::-1] else image.resize(size[::-1], self._filter)

    @property
    def _filter(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]

    def _scaled(self, pixels: Pixels, size: Size, box: Box | None = None) -> Pixels:
        """The part of each image that lies in `box`, or else the whole, at `size`."""
        if pixels.shape[2:] == size and box is None:
            return pixels
        planes = (Image.fromarray(plane) for image in pixels for plane in image)
        scaled = np.stack([np.asarray(plane.resize(size[::-1], self._filter, box)) for plane in planes])
        scaled = scaled.reshape(*pixels.shape[:2], *size)
        return scaled if scaled.dtype == np.uint8 else scaled.clip(0, 1)

    def _scaled_size(self, height: int, width: int) -> Size:
        side = self.resize or min(height, width)
        return (self.steps or ResizeSteps("shorter", (side, side), (side, side))).scaled_size(height, width)

    def _cropped(self, pixels: Pixels, size: Size, window: Size, channels: int) -> Pixels:
        """The centre of the image as it would be at `size`, in memory of its own."""
        height, width = pixels.shape[2:]
        if self.steps and self.steps.mode == "trim":
            shares = (side / whole for side, whole in zip(window, self.steps.box, strict=True))
            rows, columns = (max(1, int(share * min(height, width))) for share in shares)
            part = pixels[:, :, self._centre(height, rows), self._centre(width, columns)]
            return self._scaled(part, window).copy("K")
        down, across = self._centre(size[0], window[0]), self._centre(size[1], window[1])
        kept = down.stop - down.start, across.stop - across.start
        if _is_strip(size) and size[0] > height:
            y, x = height / size[0], width / size[1]
            box = across.start * x, down.start * y, min(across.stop * x, width), min(down.stop * y, height)
            pixels = self._scaled(pixels, kept, box)
        else:
            pixels = self._scaled(pixels, size)[:, :, down, across]
        if kept == window:
            return pixels.copy("K")
        fill = np.array(self.steps.fill if self.steps else (0,), np.uint8).reshape(1, -1, 1, 1)
        fill = _convert_channels(fill if pixels.dtype == np.uint8 else as_floats(fill), channels)
        padded = np.tile(fill, (len(pixels), 1, *window))
        top, left = (window[0] - kept[0]) // 2, (window[1] - kept[1]) // 2
        padded[:, :, top : top + kept[0], left : left + kept[1]] = _convert_channels(pixels, channels)
        return padded

    def _centre(self, side: int, kept: int) -> slice:
        rounding = round if self.crop_offset == "round" else math.floor
        start = max(0, rounding((side - kept) / 2))
        return slice(start, start + min(side, kept))


def as_floats(pixels: Pixels) -> Pixels:
    """Return pixels as floats in 0..1, with no copy if they are floats already."""
    return np.divide(pixels, 255, dtype=np.float32) if pixels.dtype == np.uint8 else pixels


def join_pixels(batches: Sequence[Pixels]) -> Pixels:
    """Concatenate batches of pixels, which stay uint8 unless one of them holds floats."""
    if len(batches) == 1:
        return batches[0]
    same_type = len({batch.dtype for batch in batches}) == 1
    return np.concatenate([batch if same_type else as_floats(batch) for batch in batches])


def on_white(pixels: Pixels, channels: int) -> Pixels:
    """Lay images that have an alpha channel on white, unless the model takes that channel too."""
    if pixels.shape[1] not in {2, 4} - {channels}:
        return pixels
    white = 255 if pixels.dtype == np.uint8 else 1
    laid = np.empty_like(pixels[:, :-1])
    for top in range(0, pixels.shape[2], _STRIP_ROWS):  # the floats of a whole photo would take gigabytes
        rows = slice(top, top + _STRIP_ROWS)
        colour, alpha = pixels[:, :-1, rows], as_floats(pixels[:, -1:, rows])
        laid[:, :, rows] = _to_dtype_of(pixels, colour * alpha + white * (1 - alpha))
    return laid


def _is_strip(size: Size) -> bool:
    """Scaling such an image by its shorter side could take far more memory than it or the result does."""
    return max(size) > _LONGEST_PHOTO * min(size)


def _convert_channels(pixels: Pixels, channels: int) -> Pixels:
    if pixels.shape[1] == channels:
        return pixels
    if pixels.shape[1] == 1:
        return pixels.repeat(channels, 1)
    if (pixels.shape[1], channels) == (3, 1):
        return _to_dtype_of(pixels, (pixels * _LUMA).sum(1, keepdims=True))
    raise InputError(f"The images have {pixels.shape[1]} channels, and the model {channels}. Convert them.")


def _to_dtype_of(pixels: Pixels, values: Pixels) -> Pixels:
    return values.round().astype(np.uint8) if pixels.dtype == np.uint8 else values.clip(0, 1)


def check_image_size(height: int, width: int, owner: str) -> None:
    """Refuse an image file that is too large to decode."""
    if max(height, width) > MAX_IMAGE_SIDE or height * width > MAX_IMAGE_PIXELS:
        limit = f"the limit is {MAX_IMAGE_SIDE:,} a side and {MAX_IMAGE_PIXELS:,} in all"
        raise InputError(f"{owner} is {height:,} by {width:,} pixels, and {limit}. Use a smaller size.")


def check_image_shape(shape: ImageShape, owner: str) -> None:
    """Refuse a model's input that is too large."""
    if min(shape) < 1 or max(shape) > MAX_INPUT_SIDE:
        problem = f"{owner} would take images of {shape}, and a side must be 1 to {MAX_INPUT_SIDE:,} pixels."
        raise InputError(f"{problem} Use another size.")


def check_resized_side(side: int, flag: str) -> None:
    """Refuse a flag that asks for an impossible size of image."""
    if not 1 <= side <= MAX_INPUT_SIDE:
        raise InputError(f"{flag} cannot be {side:,}: the limit is 1 to {MAX_INPUT_SIDE:,}. Use such a size.")
