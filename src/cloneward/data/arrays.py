"""Arrays of images: which axis is which, and what number stands for white."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from cloneward.data.decode import LazyImage
from cloneward.data.images import batch_size_for
from cloneward.data.readers.parts import Source
from cloneward.data.resize import WHITE_16_BIT, stacked
from cloneward.errors import InputError
from cloneward_runtime.decode import to_uint8_if_lossless
from cloneward_runtime.outputs import Pixels
from cloneward_runtime.shape import ImageShape, check_image_size

_CHANNELS = (1, 3, 4)
_TOLERANCE = 1e-3  # interpolation can overshoot a little
_DARK = 32


def infer_pixel_max(arrays: Sequence[NDArray[Any]], source: Source) -> int:
    """Find the value of white, for all splits at once so that a dark one is not read differently."""
    low, high = float(np.min([a.min() for a in arrays])), float(np.max([a.max() for a in arrays]))
    if not math.isfinite(low + high):
        raise InputError(f"The images in {source.name} hold NaN or infinity. Remove those images.")
    integers = all(array.dtype.kind != "f" for array in arrays)
    if low >= -_TOLERANCE:
        if high <= 1 + _TOLERANCE:
            if integers and high:
                source.notes.append("Every pixel is 0 or 1, which were read as black and white.")
            return 1
        if high <= 255 * (1 + _TOLERANCE) and (high >= _DARK or all((a % 1 == 0).all() for a in arrays)):
            if high < _DARK:
                source.notes.append(f"Pixels were read as 0..255, though the brightest is only {high:g}.")
            return 255
        if integers and high <= WHITE_16_BIT:
            return WHITE_16_BIT
    raise InputError(
        f"The pixels in {source.name} run from {low:.3g} to {high:.3g}, as if already standardised. "
        "Give them in 0..1 or 0..255, and state the model's preprocessing with --mean and --std, "
        "or --pixel-range."
    )


def channels_first(array: NDArray[Any], expected: ImageShape | None, source: Source) -> NDArray[Any]:
    """Return an NCHW view of images stored as NCHW, NHWC, NHW or flat rows."""
    said = f"The images in {source.name} are {array.dtype} of shape {array.shape}."
    if array.dtype.kind not in "buif" or not array.size:
        raise InputError(f"{said} Give numbers for pixels.")
    if array.ndim == 2:
        return _unflatten(array, expected, source)
    # Far likelier one colour image without its batch axis than many images three pixels wide.
    if array.ndim == 3 and (array.shape[2] != 3 or expected == (1, *array.shape[1:])):
        return array[:, None]
    if array.ndim == 4:
        views = [array, array.transpose(0, 3, 1, 2)]
        matching = [view for view in views if view.shape[1:] == expected]
        if plausible := matching or [view for view in views if view.shape[1] in _CHANNELS]:
            return min(plausible, key=lambda view: view.shape[1])
    raise InputError(f"{said} Give NxHxW, NxCxHxW or NxHxWxC, with 1, 3 or 4 channels.")


def _unflatten(rows: NDArray[Any], expected: ImageShape | None, source: Source) -> NDArray[Any]:
    length = rows.shape[1]
    shapes = [expected, *(ImageShape(c, math.isqrt(length // c), math.isqrt(length // c)) for c in (1, 3))]
    shape = next((shape for shape in shapes if shape and shape.size == length), None)
    if shape is None:
        raise InputError(
            f"The images in {source.name} are rows of {length:,} numbers, which make no square image. "
            "Reshape them to NxHxW or NxHxWxC."
        )
    planes = rows.reshape(-1, *shape)
    if shape.channels == 1:
        return planes
    interleaved = rows.reshape(-1, shape.height, shape.width, shape.channels).transpose(0, 3, 1, 2)
    # Read in the wrong order, an image breaks into stripes.
    is_planar = _roughness(planes) <= _roughness(interleaved)
    source.notes.append(f"Flat rows were read as {shape}, with channels {'first' if is_planar else 'last'}.")
    return planes if is_planar else interleaved


def _roughness(images: NDArray[Any]) -> float:
    sample = images[:256].astype(np.float32)
    return sum(float(np.abs(np.diff(sample, axis=axis)).sum()) for axis in (2, 3))


def array_pixels(array: NDArray[Any], pixel_max: int, source: Source) -> Tensor:
    """Copy NCHW images, as uint8 if that loses nothing and otherwise as float32 in 0..1."""
    shape = ImageShape(*array.shape[1:])
    check_image_size(shape.height, shape.width, f"An image in {source.name}")

    def scaled(batch: NDArray[Any]) -> Pixels:
        if pixel_max == 255 and batch.dtype.kind != "f":
            return batch.astype(np.uint8, copy=False)
        return to_uint8_if_lossless((batch.astype(np.float32) / pixel_max).clip(0, 1))

    size = batch_size_for(shape)
    return stacked(map(scaled, np.split(array, range(size, len(array), size))), len(array), shape)


def lazy_arrays(array: NDArray[Any], pixel_max: int, source: Source) -> list[LazyImage]:
    """Stand for NCHW images among others of other sizes."""

    def pixels(row: int, side: int | None) -> Pixels:
        return array_pixels(array[row : row + 1], pixel_max, source).numpy()

    shape = partial(ImageShape, *array.shape[1:])
    return [LazyImage(shape, partial(pixels, row)) for row in range(len(array))]
