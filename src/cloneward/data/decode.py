"""The runtime's decoding, for the files of a data set and for a caller's photos."""

import os
import statistics
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cloneward.data.readers.filesystem import File
from cloneward.errors import InputError
from cloneward_runtime import decode
from cloneward_runtime.outputs import Pixels
from cloneward_runtime.resize import WHITE_16_BIT, Resizing, join_pixels
from cloneward_runtime.shape import ImageShape

ImageSource = File | str | os.PathLike[str] | Image.Image

LARGEST_COMMON_SIDE = 224
_SURVEYED_FILES, _SURVEYED_PIXELS = 32, 2**26


def decode_images(sources: Sequence[ImageSource], shape: ImageShape, resizing: Resizing | None) -> Tensor:
    """Decode a caller's files or Pillow images into the very pixels that `serve` and the runtime get."""
    steps = for_callers(shape, resizing)
    return torch.from_numpy(join_pixels([decode.decode_photo(source, steps) for source in sources]))


def for_callers(shape: ImageShape, resizing: Resizing | None) -> Resizing:
    """Return a model's resizing as the runtime carries it out."""
    return Resizing(**vars(resizing or Resizing())).ending_in(shape)


@dataclass(frozen=True, slots=True)
class LazyImage:
    """One image of a data set, decoded only when its final size is known, so that photos never pile up."""

    shape: Callable[[], ImageShape]
    pixels: Callable[[int | None], Pixels]
    """1xCxHxW, with any alpha last. A huge image may come scaled down, to well over a given shorter side."""
    file: File | None = None
    """Unless it comes from a Python object."""
    content_key: Hashable = None
    """The same for copies, where the image has no file and its pixels are slow to get."""


def lazy_image(file: File, white: int) -> LazyImage:
    """Stand for the image in a file. `white` counts only if the file has more than 8 bits."""
    return LazyImage(partial(_file_shape, file), partial(_file_pixels, file, white), file)


def _file_shape(file: File) -> ImageShape:
    with decode.opened_image(file) as image:
        return decode.pillow_shape(image)


def _file_pixels(file: File, white: int, side: int | None) -> Pixels:
    with decode.opened_image(file) as image:
        return decode.decoded(image, side, white if decode.is_deep(image) else WHITE_16_BIT)


def opens_as_image(file: File) -> bool:
    """Say whether a file has the header of an image."""
    with suppress(InputError), warnings.catch_warnings(action="ignore"), decode.opened_image(file):
        return True
    return False


def read_start(file: File, count: int = 16) -> bytes:
    """Return a file's first bytes, or refuse it if they are not an image's."""
    with file.open() as stream:
        start = stream.read(count)
    decode.check_start(start, file)
    return start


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


def survey_files(files: Sequence[File], notes: list[str]) -> int:
    """Return the `white_level` of these files, as far as an even sample tells."""
    # Each stretch of this order is spread over all the files.
    order = np.argsort(np.arange(len(files)) * 0.6180339887 % 1).tolist()
    brightest, decoded = 0, 0
    with warnings.catch_warnings(action="ignore"):
        for count, file in enumerate(map(files.__getitem__, order)):
            if count >= _SURVEYED_FILES and (not decoded or decoded > _SURVEYED_PIXELS or brightest >= 2**14):
                break
            with decode.opened_image(file) as image:
                if decode.is_deep(image):
                    brightest = max(brightest, int(decode.deep_values(image).max()))
                    decoded += max(2**14, image.width * image.height)
                # A camera's JPEG is an MPO if it holds a preview.
                if image.format != "MPO" and getattr(image, "is_animated", False):
                    notes.append(
                        f"Of {image.format} files with several frames, only the first frame is used."
                    )
    return decode.white_level(brightest)
