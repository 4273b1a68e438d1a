"""A data set whose labels and splits are settled, and whose images are still as they came."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TypeVar

from cloneward.data.decode.arrays import array_pixels, channels_first, infer_pixel_max
from cloneward.data.decode.image_files import common_shape, read_start
from cloneward.data.images import Dataset, Images
from cloneward.data.lazy import SMALL_BYTES, LazyPixels
from cloneward.data.readers.raw import LazyImage, RawDataset, Split
from cloneward.data.resize import ResizeSpec, check_room, resize_images
from cloneward.progress import Progress, silent
from cloneward.shape import ImageShape

_MEASURED = 256
"""How many pictures of a large set are opened for their size."""
_CHECKED = 5000
"""And how many files are seen to start as an image does."""
_TRIED = 8

T = TypeVar("T")


class Scan:
    def __init__(self, data: Dataset) -> None:
        self.data = data
        """Its pictures have no fit yet, so any can be tried on them. Labels and rows may be changed."""

    @cached_property
    def pictures(self) -> list[LazyImage]:
        """Empty for arrays, and for images that were fitted before."""
        stores = [images.lazy for images in self.data.splits.values()]
        return [picture for lazy in stores if lazy and not lazy.fits for picture in lazy.pictures]

    @cached_property
    def sampled_shapes(self) -> list[ImageShape]:
        if not self.pictures:
            return [images.shape for images in self.data.splits.values()]
        return _shapes(_spread(self.pictures, _MEASURED))

    def shapes(self, every: bool = False) -> list[ImageShape]:
        """Each picture's if they are small or `every` is set, and otherwise a sample's."""
        sample = self.sampled_shapes
        small = len(self.pictures) * max(shape.size for shape in sample) <= SMALL_BYTES
        return self._every_shape if len(self.pictures) > len(sample) and (every or small) else sample

    @cached_property
    def _every_shape(self) -> list[ImageShape]:
        return _shapes(self.pictures)

    def fitted(self, fit: ResizeSpec, progress: Progress = silent) -> Dataset:
        """The images at one shape. Small data is decoded now, and other pictures when they are used."""
        notes, splits = list(self.data.notes), self.data.splits
        if fit.shape is None:
            fit = fit.ending_in(common_shape([fit.result(shape) for shape in self.shapes(every=True)], notes))
        assert fit.shape
        at_once = not self.pictures or LazyPixels(self.pictures, fit.shape).is_small
        if self.pictures:
            if any(shape[1:] != fit.shape[1:] for shape in self.shapes()):
                notes.append(f"Images of other sizes were brought to {fit.shape}.")
        else:
            others = [shape for shape in self.sampled_shapes if shape != fit.shape]
            notes += [f"Images of {shape} were brought to {fit.shape}." for shape in others]
        if at_once and fit.shape not in self.sampled_shapes:
            held = [images for images in splits.values() if self.pictures or not images.lazy]
            check_room(sum(map(len, held)), fit.shape)
        fitted = {split: resize_images(images, fit) for split, images in splits.items()}
        if not at_once:
            self._look_for_damage(fit, notes)
        elif self.pictures:
            for split, images in fitted.items():
                assert images.lazy is not None
                task = f"Reading the {split} images" if len(fitted) > 1 else "Reading images"
                fitted[split] = Images(images.lazy.decode(partial(progress, task), notes), images.labels)
        return replace(self.data.with_splits(fitted), notes=tuple(dict.fromkeys(notes)))

    def _look_for_damage(self, fit: ResizeSpec, notes: list[str]) -> None:
        """What is cheap to find is better found now than in the middle of an audit."""
        files = [picture.file for picture in self.pictures if picture.file]
        for file in [*(file for file in files if not file.size), *_spread(files, _CHECKED)]:
            read_start(file)
        LazyPixels(_spread(self.pictures, _TRIED), self.data.test.shape).fitted(fit).decode(notes=notes)


def unfitted(found: RawDataset, expected: ImageShape | None, owner: str) -> dict[Split, Images]:
    """Each split without its labels. `expected` helps to tell an array's axes."""
    arrays = {
        split: channels_first(part.images, expected, owner, found.notes)
        for split, part in found.parts.items()
        if not isinstance(part.images, list)
    }
    white = infer_pixel_max(list(arrays.values()), owner, found.notes) if arrays else 1
    pixels = {split: Images(array_pixels(array, white, owner)) for split, array in arrays.items()}
    if len(pixels) == len(found.parts) and len({images.shape for images in pixels.values()}) == 1:
        return pixels
    pictures: Mapping[Split, list[LazyImage]] = {
        split: part.images if isinstance(part.images, list) else _as_pictures(pixels[split])
        for split, part in found.parts.items()
    }
    (first,) = _shapes(next(iter(pictures.values()))[:1])
    return {split: Images(LazyPixels(listed, first)) for split, listed in pictures.items()}


def _as_pictures(images: Images) -> list[LazyImage]:
    return [LazyImage(partial(ImageShape, *images.shape), row.clone) for row in images.pixels.split(1)]


def _shapes(pictures: Sequence[LazyImage]) -> list[ImageShape]:
    with warnings.catch_warnings(action="ignore"):
        return [picture.shape() for picture in pictures]


def _spread(items: Sequence[T], count: int) -> Sequence[T]:
    return items if len(items) <= count else [items[place * len(items) // count] for place in range(count)]
