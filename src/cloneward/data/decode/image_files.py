"""Image files, decoded with Pillow."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from cloneward.data.readers.filesystem import File
from cloneward.data.readers.raw import LazyImage
from cloneward.errors import InputError, first_line
from cloneward.limits import MAX_IMAGE_PIXELS, check_image_size
from cloneward.shape import ImageShape

LARGEST_COMMON_SIDE = 224

# Pillow can open more, some of it by starting other programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")


def lazy_image(file: File) -> LazyImage:
    return LazyImage(partial(_file_shape, file), partial(_file_pixels, file), file)


def read_start(file: File, count: int = 16) -> bytes:
    """A file's first bytes, once they are seen to be an image's."""
    with file.open() as stream:
        start = stream.read(count)
    tests = (Image.OPEN[name][1] for name in _formats())
    if not any(accepts(start[:16]) for accepts in tests if accepts):
        raise _not_an_image(file)
    return start


def _file_shape(file: File) -> ImageShape:
    with _opened(file) as image:
        return pillow_shape(image)


def _file_pixels(file: File) -> Tensor:
    with _opened(file) as image:
        return pillow_pixels(image)


@cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _not_an_image(file: File) -> InputError:
    return InputError(
        f"{file.name} is damaged, or not one of {', '.join(_formats())}. Replace it or remove it."
    )


@contextmanager
def _opened(file: File) -> Iterator[Image.Image]:
    with file.open() as stream:
        try:
            with Image.open(stream, formats=_formats()) as image:
                check_image_size(image.height, image.width, file.name)
                yield image
        except InputError:
            raise
        except Image.DecompressionBombError as error:
            raise InputError(
                f"{file.name} is over the limit of {MAX_IMAGE_PIXELS:,} pixels. Use a smaller size."
            ) from error
        except UnidentifiedImageError as error:
            raise _not_an_image(file) from error
        except Exception as error:  # Pillow's decoders raise many kinds
            raise InputError(
                f"Cannot read {file.name}: {first_line(error).rstrip('.')}. Replace it or remove it."
            ) from error


def pillow_shape(image: Image.Image) -> ImageShape:
    # Pillow gives a TIFF's size after its rotation, and any other's before.
    turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    height, width = (image.width, image.height) if turned else (image.height, image.width)
    return ImageShape(1 if _is_grey(image) else 3, height, width)


def pillow_pixels(image: Image.Image) -> Tensor:
    image = ImageOps.exif_transpose(image) or image
    if image.mode[0] in "IF":
        values = np.asarray(image, np.float32) / (1 if image.mode == "F" else 65535)
        if not 0 <= values.min() <= values.max() <= 1:
            raise ValueError("its pixels are neither 16-bit numbers nor floats in 0..1")
        return to_uint8_if_lossless(torch.from_numpy(values))[None, None]
    mode = "L" if _is_grey(image) else "RGB"
    image = image.convert("RGBA").convert(mode + "A") if image.has_transparency_data else image.convert(mode)
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)[None]


def _is_grey(image: Image.Image) -> bool:
    if image.mode == "P":
        palette = image.getpalette() or []
        return palette[0::3] == palette[1::3] == palette[2::3]
    return Image.getmodebase(image.mode) == "L"


def to_uint8_if_lossless(pixels: Tensor) -> Tensor:
    """Floats in 0..1 as uint8, if that loses nothing."""
    levels = (pixels * 255).round_()
    return levels.byte() if (levels / 255).sub_(pixels).abs_().max() < 1e-6 else pixels


def common_shape(shapes: Sequence[ImageShape], notes: list[str]) -> ImageShape:
    channels = max(shape.channels for shape in shapes)
    sizes = {shape[1:] for shape in shapes}
    if len(sizes) == 1:
        return ImageShape(channels, *sizes.pop())
    height, width = (statistics.median_low(shape[axis] for shape in shapes) for axis in (1, 2))
    scale = min(1, LARGEST_COMMON_SIDE / max(height, width))
    shape = ImageShape(channels, max(1, round(height * scale)), max(1, round(width * scale)))
    notes.append(f"The images come in {len(sizes):,} sizes. All were resized to {shape}.")
    return shape
