"""Image files, decoded with Pillow and stacked at one size."""

import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from cloneward.data.fitting import Fit, allocate, on_white
from cloneward.data.found import Picture
from cloneward.data.tree import File
from cloneward.errors import InputError, first_line
from cloneward.limits import MAX_IMAGE_PIXELS, check_image_size
from cloneward.shape import ImageShape

LARGEST_COMMON_SIDE = 224

# Pillow can open more, some of it by starting other programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")


def file_picture(file: File) -> Picture:
    def shape() -> ImageShape:
        with _opened(file) as image:
            return pillow_shape(image)

    def pixels() -> Tensor:
        with _opened(file) as image:
            return pillow_pixels(image)

    return Picture(shape, pixels)


@contextmanager
def _opened(file: File) -> Iterator[Image.Image]:
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    with file.open() as stream, warnings.catch_warnings(action="ignore"):
        try:
            with Image.open(stream, formats=formats) as image:
                check_image_size(image.height, image.width, file.name)
                yield image
        except InputError:
            raise
        except Image.DecompressionBombError as error:
            raise InputError(
                f"{file.name} is over the limit of {MAX_IMAGE_PIXELS:,} pixels. Use a smaller size."
            ) from error
        except UnidentifiedImageError as error:
            raise InputError(
                f"{file.name} is damaged, or not one of {', '.join(formats)}. Replace it or remove it."
            ) from error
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
        return narrowed(torch.from_numpy(values))[None, None]
    mode = "L" if _is_grey(image) else "RGB"
    image = image.convert("RGBA").convert(mode + "A") if image.has_transparency_data else image.convert(mode)
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)[None]


def _is_grey(image: Image.Image) -> bool:
    if image.mode == "P":
        palette = image.getpalette() or []
        return palette[0::3] == palette[1::3] == palette[2::3]
    return Image.getmodebase(image.mode) == "L"


def narrowed(pixels: Tensor) -> Tensor:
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


def stack_pictures(
    pictures: Sequence[Picture], fit: Fit, notes: list[str], progress: Callable[[float], None]
) -> Tensor:
    assert fit.shape
    stack = allocate(len(pictures), fit.shape, torch.uint8)
    for row, picture in enumerate(pictures):
        pixels = picture.pixels()
        if pixels.shape[1] in (2, 4) and pixels.shape[1] != fit.shape.channels:
            if (pixels[:, -1] < (255 if pixels.dtype == torch.uint8 else 1)).any():
                notes.append("Images with transparent parts were laid on white.")
            pixels = on_white(pixels)
        if pixels.shape[2:] != fit.shape[1:]:
            notes.append(f"Images of other sizes were brought to {fit.shape}.")
        pixels = fit.apply(pixels)
        if pixels.is_floating_point() and not stack.is_floating_point():
            stack = allocate(len(pictures), fit.shape, torch.float32).copy_(stack).div_(255)
        stack[row] = pixels[0] if pixels.dtype == stack.dtype else pixels[0] / 255
        if row % 100 == 0 or row + 1 == len(pictures):
            progress((row + 1) / len(pictures))
    return stack
